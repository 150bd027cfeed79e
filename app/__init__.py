"""Bidwright replays yesterday's ad auctions to publish tomorrow's bids. Start with `Project`."""

from typing import TYPE_CHECKING

from bidwright.storage.errors import BidwrightError

if TYPE_CHECKING:
    from bidwright.tasks.project import Project

__all__ = ["BidwrightError", "Project"]


def __getattr__(name: str) -> object:
    if name == "Project":  # imported on first use, so that the command line starts quickly
        from bidwright.tasks.project import Project

        return Project
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
