"""The `report` stage."""

from bidwright.tasks.core.stage import StageMetadata


class ReportMetadata(StageMetadata):
    """`address` is the path or URL of the HTML page."""

    address: str
