"""Commands that run flows, on a local server and cluster unless external ones are configured."""

import gc
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bidwright.cli import options
from bidwright.cli.options import DAY, open_project, set_config_path
from bidwright.cli.terminal import escape_unprintable, print_message, show_progress

if TYPE_CHECKING:
    from bidwright.launcher import Services

SERVER_DIRECTORY_NAME = "bidwright-server"

port_option = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=4200,
    show_default=True,
    help="The UI's port on 127.0.0.1; 0 is any free port.",
)


@contextmanager
def _start_project_services(ui_port: int | None = None) -> Iterator["Services"]:
    """Start the project's services. Import flows inside the block, so that Prefect loads in parallel."""
    from bidwright.launcher import start_services
    from bidwright.storage.settings import ENVIRONMENT_PREFIX, resolve_settings_path

    settings, path, home = open_project().settings, resolve_settings_path(None), None
    if ui_port is not None:
        home = path.parent / SERVER_DIRECTORY_NAME
        # A served run has a different working directory.
        if path.exists():
            set_config_path(path)
        if not path.exists() or f"{ENVIRONMENT_PREFIX}STORE" in os.environ:
            os.environ[f"{ENVIRONMENT_PREFIX}STORE"] = settings.store
    with start_services(settings.dask_address, ui_port=ui_port, home=home) as services:
        gc.freeze()
        yield services


def _validate_days(first_day: date, last_day: date) -> None:
    """Reject a reversed range or a future day before any service starts."""
    from bidwright.tasks.core.days import list_days_between, validate_run_days

    validate_run_days(open_project().settings, list_days_between(first_day, last_day))


def _validate_stages(only: list[str], *, include_handover: bool) -> None:
    """Reject an invalid `--only` before any service starts."""
    from bidwright.tasks.pipeline.tables import STAGE_BY_TABLE

    # Importing the graph here would delay the services, so names known to be valid skip it.
    if set(only) - set(STAGE_BY_TABLE.values()):
        from bidwright.tasks.pipeline.graph import select_stages

        select_stages(only, include_handover=include_handover)


@click.command()
@click.option("--day", type=DAY, required=True, help="The last day of data. The bids are for the day after.")
@options.only
@options.config
def run(day: date, only: list[str]) -> None:
    """Run the nightly flow for one day."""
    _validate_days(day, day)
    _validate_stages(only, include_handover=True)
    with show_progress(), _start_project_services():
        from bidwright.flows import runs

        runs.run(day, only)


@click.command()
@click.option("--from", "first_day", type=DAY, required=True, help="The first day.")
@click.option("--to", "last_day", type=DAY, required=True, help="The last day, inclusive.")
@options.only
@options.config
def backfill(first_day: date, last_day: date, only: list[str]) -> None:
    """Run each day of a range. Never changes the live bids."""
    _validate_days(first_day, last_day)
    _validate_stages(only, include_handover=False)
    with show_progress(), _start_project_services():
        from bidwright.flows import runs

        runs.backfill(first_day, last_day, only)


@click.command()
@click.option("--day", type=DAY, required=True, help="The last day of data.")
@options.output_format
@options.config
def study(day: date, output_format: str) -> None:
    """Run the paper's comparisons, on held-out days."""
    with show_progress(), _start_project_services():
        from bidwright.flows import runs

        runs.run(day, ["study"])
    from bidwright.cli.output import write_table

    write_table(open_project().table("study", day), output_format, limit=0)


@click.command()
@port_option
@options.config
def serve(port: int) -> None:
    """Serve the Prefect UI and the nightly schedule, until Ctrl-C."""
    with _start_project_services(port) as services:
        _serve_project(services)


def _serve_project(services: "Services") -> None:
    from bidwright.deployments.definitions import build_deployments
    from bidwright.deployments.serve import serve_deployments

    settings = open_project().settings

    def print_addresses(deployment_urls: dict[str, str]) -> None:
        addresses = {
            "Prefect UI": services.ui_url,
            "Dask scheduler": services.dask_address,
            "Dask dashboard": services.dashboard_url,
        }
        for name, address in (addresses | deployment_urls).items():
            if address:
                click.echo(f"{name:<15} {address}")
        if services.password_path:  # not the password itself: a supervisor logs this output
            print_message(f"To sign in to the UI, paste the output of: cat {shlex.quote(str(services.password_path))}")
        print_message(
            f"The nightly run's schedule is '{settings.schedule.cron}' in {settings.timezone}. Press Ctrl-C to stop."
        )

    serve_deployments(build_deployments(settings), print_addresses, services.check_running)


@click.command()
@click.option(
    "--folder",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="bidwright-demo",
    show_default=True,
    help="The directory for the demo's inputs, settings and store.",
)
@click.option("--serve", "keep_serving", is_flag=True, help="Serve the UI after the run.")
@port_option
def demo(directory: Path, keep_serving: bool, port: int) -> None:
    """Run the nightly flow on synthetic inputs."""
    from bidwright.tasks.demo.project import create_demo_project, isolate_environment

    isolate_environment()
    print_message(f"Generating synthetic inputs in {directory}. The first run also compiles the numerical code.")
    config_path, day = create_demo_project(directory)
    set_config_path(config_path)
    with _start_project_services(port if keep_serving else None) as services:
        from bidwright.flows.demo import run_demo
        from bidwright.tasks.demo.project import list_headlines

        with show_progress():
            nightly_run = run_demo(day)
        print_message(f"All data is synthetic. Next: bidwright show campaigns --config {config_path}")
        for line in list_headlines(open_project().store, nightly_run):
            click.echo(escape_unprintable(line))
        if keep_serving:
            _serve_project(services)
