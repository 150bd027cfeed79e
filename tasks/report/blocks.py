"""The content model of a report section. All text is unescaped: each renderer escapes it."""

from dataclasses import dataclass, field

import pyarrow as pa


@dataclass(frozen=True)
class HeadlineMetric:
    """A headline number, already formatted, with an optional line under it."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Table:
    """A table for display. Column names are the headings, and `formats` maps them to specs such as "+.1%"."""

    title: str
    rows: pa.Table
    formats: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Picture:
    """An SVG, PNG or JPEG; `caption` is also its alternative text."""

    caption: str
    data: bytes
    media_type: str = "image/png"


Block = str | Table | Picture  # a string is a paragraph


@dataclass(frozen=True)
class Section:
    """One stage's part of the report.

    Attributes:
        warnings: What the reader should act on. The page lists those of all sections at its top.
        is_critical: Whether the warnings mean that something has stopped. They are then listed first, in red.
    """

    title: str
    blocks: list[Block]
    metrics: list[HeadlineMetric] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_critical: bool = False
    is_lead: bool = False  # it comes first on the page, without displacing the next section's metrics from the top


def format_cell(value: object, spec: str = "") -> str:
    """Format a table cell with `spec`, or a float according to its magnitude. None and NaN are empty."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and not spec:
        spec = ",.2f" if abs(value) >= 100 else ".3f" if abs(value) >= 1 else ".4g"
    return format(value, spec)


def get_amount_format(magnitude: float) -> str:
    """Return the format spec for amounts of money or GMV of about `magnitude`: fewer decimals if larger."""
    return ",.0f" if abs(magnitude) >= 1000 else ",.2f" if abs(magnitude) >= 0.1 or not magnitude else ".3g"


def format_amount(value: float) -> str:
    """Format one amount of money or GMV."""
    return format(value, get_amount_format(value))
