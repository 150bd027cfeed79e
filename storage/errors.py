"""Errors that the user can fix. Each message names the cause and the fix, and is shown verbatim."""


class BidwrightError(Exception):
    """The base class of every error that is reported without a traceback."""


class InvalidSettingsError(BidwrightError):
    """The settings file or a BIDWRIGHT_* environment variable is invalid."""


class InvalidInputError(BidwrightError):
    """An input file or argument is invalid."""


class NonStringIdError(InvalidInputError):
    """A caller passed an id as a number, which cannot distinguish 007 from 7."""

    def __init__(self, message: str = "Ids are text. Pass them as str, such as '7' for 7.") -> None:
        super().__init__(message)


class MissingDataError(BidwrightError):
    """The store does not contain the requested data."""


class DamagedObjectError(MissingDataError):
    """The object or manifest at `key` in the store is missing, truncated or corrupt."""

    def __init__(self, message: str, key: str = "") -> None:  # unpickling passes `message`, then restores `key`
        super().__init__(message)
        self.key = key


class UnavailableError(BidwrightError):
    """The store, the Dask cluster or the Prefect server is unavailable. A retry may succeed."""


class ObjectNotFoundError(UnavailableError):
    """A bucket has no object at the requested key."""


class RunFailedError(BidwrightError):
    """At least one stage of a run failed."""
