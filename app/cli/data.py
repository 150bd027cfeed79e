"""Commands that create a project, ingest input and print tables."""

from datetime import date

import click

from bidwright.cli import options
from bidwright.cli.options import DAY, open_project
from bidwright.cli.terminal import print_message, show_progress

limit_option = click.option(
    "--limit", type=click.IntRange(0), help="Maximum number of rows; 0 is unlimited.  [default: 50 in a table]"
)


@click.command()
@options.config
def init() -> None:
    """Write a commented bidwright.toml."""
    from bidwright.storage.settings import resolve_settings_path, write_template

    write_template(path := resolve_settings_path(None))
    print_message(f"Wrote {path}. For auctions, set `slots` in it; then use `bidwright ingest`.")


@click.command()
@click.argument("kind")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--day", type=DAY, help="The day of rows that have no date.")
@click.option("--replace", is_flag=True, help="Replace the days that the files contain.")
@click.option("--force", is_flag=True, help="Allow --replace, or a changed source file, to drop most of a day.")
@options.config
def ingest(kind: str, files: tuple[str, ...], day: date | None, replace: bool, force: bool) -> None:
    """Validate and store input: all of the files, or none.

    KIND is auctions, conversions, goals, results, creatives or impressions.
    A FILE may be a path, a directory, a URL or a quoted pattern.
    """
    from bidwright.tasks.ingest.files import summarize_outcomes

    with show_progress():
        outcomes = open_project().ingest(kind, *files, day=day, replace=replace, force=force)
    for outcome in summarize_outcomes(outcomes):
        print_message(str(outcome), *outcome.notes)


@click.command()
@click.argument("table")
@options.latest_day
@options.output_format
@limit_option
@options.config
def show(table: str, day: date | None, output_format: str, limit: int | None) -> None:
    """Print a table of a run, such as bids, campaigns or curves."""
    from bidwright.cli.output import write_batches
    from bidwright.tasks.core.stage import StageMetadata
    from bidwright.tasks.pipeline.tables import find_published_table

    published = find_published_table(open_project().store, table, day)
    write_batches(published.iter_batches(), published.row_count, output_format, limit)
    notes = StageMetadata.from_manifest(published.manifest).notes
    print_message(f"From the run for {published.manifest.day}.", *notes)


@click.command()
@click.option("--day", type=DAY, required=True, help="The day whose auctions are replayed.")
@click.option("--bids", metavar="FILE", help="A file of ad_id,take_rate. Other ads bid as logged.")
@click.option("--budgets", is_flag=True, help="Print when each budget is exhausted, and the resulting loss.")
@options.output_format
@limit_option
@options.config
def replay(day: date, bids: str | None, budgets: bool, output_format: str, limit: int | None) -> None:
    """Replay one day: totals per ad, within the budgets in goals."""
    from bidwright.cli.output import write_table

    with show_progress():
        what_if = open_project().replay(day, bids)
    write_table(what_if.budgets if budgets else what_if.ads, output_format, limit)
    print_message(what_if.summary, *what_if.notes)
