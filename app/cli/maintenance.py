"""Commands that maintain the store and the live bids."""

from datetime import date

import click

from bidwright.cli import options
from bidwright.cli.options import DAY, open_project
from bidwright.cli.terminal import print_message


@click.command()
@click.option("--from", "first_day", type=DAY, help="The first day.  [default: two weeks before the last]")
@click.option("--to", "last_day", type=DAY, help="The last day.  [default: the latest with any work]")
@options.output_format
@options.config
def status(first_day: date | None, last_day: date | None, output_format: str) -> None:
    """Print the state of each stage, by day."""
    import pyarrow as pa

    from bidwright.cli.output import write_table

    project = open_project()
    table = project.status(first_day, last_day)
    rows = table.to_pylist()
    if rows and output_format == "table":
        active_stages = {row["stage"] for row in rows if row["state"] != "none"}
        pivot_rows: dict[date, dict[str, object]] = {}
        for row in (row for row in rows if row["stage"] in active_stages):
            pivot_row = pivot_rows.setdefault(row["day"], {"day": row["day"]})
            pivot_row[row["stage"]] = row["state"].replace("none", "-")
        table = pa.Table.from_pylist(list(pivot_rows.values()))
    write_table(table, output_format, limit=0)
    if not rows:
        print_message(f"{project.settings.store} is empty. Start with `bidwright ingest`.")
    for row in rows:
        if row["state"] in ("failed", "damaged", "held", "live"):
            print_message(f"{row['day']} {row['stage']} {row['state']}: {row['detail']}")
    if reports := [row for row in rows if (row["stage"], row["state"]) == ("report", "done")]:
        print_message(f"{reports[-1]['day']} report: {reports[-1]['detail']}")


@click.command()
@click.option("--day", type=DAY, required=True, help="The day that the plan was made from.")
@options.config
def release(day: date) -> None:
    """Hand over a plan that is held or was rolled back."""
    print_message(open_project().release(day))


@click.command()
@options.config
def rollback() -> None:
    """Restore the plan that was live before this one."""
    print_message(open_project().rollback())


@click.command()
@options.config
def repair() -> None:
    """Verify the store, and recover from damage. Exits with status 1 if input must be ingested again."""
    result = open_project().repair()
    print_message(str(result))
    if result.required_inputs:
        raise click.exceptions.Exit(1)


@click.command()
@options.config
def prune() -> None:
    """Delete unreferenced objects from the store."""
    result = open_project().prune()
    print_message(f"Deleted {result.object_count:,} objects, {result.byte_count / 1e6:,.1f} MB.")
    if result.pinned_count:
        print_message(f"Kept {result.pinned_count:,} more that running processes may still need.")
