"""The settings of the `results` stage."""

from typing import Literal

from pydantic import Field

from bidwright.analyses.parameters import SettingsSection


class ResultsSettings(SettingsSection):
    """The `[results]` settings."""

    by: tuple[str, ...] | None = Field(
        None,
        description="The columns that make a segment; default: the breakdown columns found",
        examples=[["age", "gender"]],
    )
    method: Literal["pooled", "linear", "log_linear", "one_step", "two_step"] = Field(
        "pooled", description="pooled, linear, log_linear, one_step or two_step"
    )
