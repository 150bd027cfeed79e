"""The `bidwright` command."""

import gc
import os
import sys

import click

from bidwright.cli import data, maintenance, options, run, score
from bidwright.cli.terminal import print_message
from bidwright.storage.errors import BidwrightError


@click.group(
    commands=[
        *(data.init, data.ingest, data.show, data.replay),
        *(run.demo, run.run, run.backfill, run.study, run.serve),
        *(score.curve, score.score),
        *(maintenance.status, maintenance.release, maintenance.rollback, maintenance.prune, maintenance.repair),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="bidwright")
@options.config
def bidwright() -> None:
    """Replay yesterday's ad auctions to publish tomorrow's bids. Start with `bidwright demo`."""


def main() -> None:
    """The console script. Prints an expected error as one message, and exits with status 1."""
    gc.set_threshold(50_000)  # the default triggers many collections during imports
    # Arrow reads this on import, here and in flows and workers. jemalloc touches fewer new pages than its default.
    if sys.platform == "linux" and os.uname().machine == "x86_64":
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "jemalloc")
    try:
        bidwright()
    except (BidwrightError, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            print_message(f"Error: {error.filename}: {error.strerror}.")
        else:
            print_message(f"Error: {error}")
        sys.exit(1)
    finally:
        gc.freeze()  # skips the final collection, which would delay the exit
