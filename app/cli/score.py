"""Commands that query a published model or curve."""

from datetime import date
from pathlib import Path

import click

from bidwright.cli import options
from bidwright.cli.options import DAY, open_project
from bidwright.cli.terminal import print_message, show_progress


@click.command()
@click.argument("campaign")
@options.latest_day
@click.option(
    "--draw",
    "chart_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also save a chart as this PNG or SVG file. SVG shows ids in any writing system.",
)
@options.output_format
@options.config
def curve(campaign: str, day: date | None, chart_path: Path | None, output_format: str) -> None:
    """Print a campaign's cost, GMV and marginal ROI by budget."""
    from bidwright.cli.output import write_table
    from bidwright.tasks.report.budget_chart import draw_budget_curve

    with show_progress():
        table = open_project().budget_curve(campaign, day)
    if chart_path:
        draw_budget_curve(table, campaign, chart_path)
        print_message(f"Wrote {chart_path}.")
    write_table(table, output_format, limit=0)


@click.group()
def score() -> None:
    """Print the latest model's predictions, in input order."""


@score.command()
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True)
@click.option("--category", help="The images' category.  [default: compare with all]")
@options.output_format
@options.config
def creatives(images: tuple[str, ...], category: str | None, output_format: str) -> None:
    """Predict each image's conversion rate."""
    from bidwright.cli.output import write_table

    with show_progress():
        table = open_project().score_creatives(*images, category=category)
    write_table(table, output_format, limit=0)


@score.command()
@click.argument("file")
@click.option("--day", type=DAY, help="The day of rows that have no date.")
@options.output_format
@options.config
def context(file: str, day: date | None, output_format: str) -> None:
    """Predict each row's click rate."""
    from bidwright.cli.output import write_batches

    with show_progress():
        write_batches(open_project().stream_context_scores(file, day), None, output_format, limit=0)
