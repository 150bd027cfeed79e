"""Text formatting that stages and report sections share."""


def format_gmv_name(unit: str) -> str:
    """Return a heading for GMV in `unit`: "GMV" for money, or else what it counts, such as "Clicks"."""
    return "GMV" if unit == "money" else unit.removeprefix("expected ").capitalize()


def format_change(new: float, old: float) -> str:
    """Return the relative change as a signed percentage, or "n/a" if `old` is 0."""
    return f"{new / old - 1:+.1%}" if old else "n/a"


def format_gmv_label(unit: str) -> str:
    """Return "GMV", followed by `unit` unless that is money."""
    return "GMV" if unit == "money" else f"GMV ({unit})"


MAX_LISTED_NAMES = 5


def format_names(names: list[str]) -> str:
    """Return the first MAX_LISTED_NAMES of `names`, quoted, and the number of the rest."""
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(map(repr, names[:MAX_LISTED_NAMES])) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )
