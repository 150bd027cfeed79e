"""Options that several commands share."""

import os
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bidwright.storage.errors import BidwrightError

if TYPE_CHECKING:
    from bidwright.tasks.project import Project

CONFIG_VARIABLE = "BIDWRIGHT_CONFIG"


class DayType(click.ParamType[date]):
    """A click parameter that `parse_day` converts to a date."""

    name = "YYYY-MM-DD"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> date:
        from bidwright.tasks.core.days import parse_day

        try:
            return parse_day(value)
        except BidwrightError as error:
            self.fail(str(error), param, ctx)


DAY = DayType()


def set_config_path(path: str | os.PathLike[str] | None) -> None:
    """Export `path` as BIDWRIGHT_CONFIG, where flows and served runs look for the settings file."""
    if path:
        os.environ[CONFIG_VARIABLE] = str(Path(path).absolute())


def open_project() -> "Project":
    """Open the project of the current settings file. The import is deferred to keep `--help` fast."""
    from bidwright.tasks.project import Project

    return Project()


config = click.option(
    "--config",
    metavar="FILE",
    expose_value=False,
    callback=lambda _, __, path: set_config_path(path),
    help="The settings file.  [default: ./bidwright.toml]",
)
output_format = click.option(
    "--format", "output_format", type=click.Choice(["table", "csv", "json"]), default="table", show_default=True
)
only = click.option(
    "--only",
    metavar="STAGE,...",
    multiple=True,
    callback=lambda _, __, values: [name.strip() for value in values for name in value.split(",")],
    help="Run only these stages and their upstream stages.",
)
latest_day = click.option("--day", type=DAY, help="The run's day.  [default: the latest]")
