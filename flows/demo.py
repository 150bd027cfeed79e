"""The flow runs of `bidwright demo`."""

from datetime import date, timedelta

from bidwright.flows import runs
from bidwright.storage.pretrained import ModelUnavailableError
from bidwright.tasks.core.outcomes import FailedStepsError, Run


def run_demo(day: date) -> Run:
    """Plan the day before `day`, so that there is a plan to evaluate, and then run the night.

    A stage that fails only because a pretrained model cannot be downloaded does not fail the demo.
    """
    runs.run(day - timedelta(1), ["bids"])
    try:
        return runs.nightly(day)
    except FailedStepsError as error:
        if {failure.error_type for failure in error.run.failures} == {ModelUnavailableError}:
            return error.run
        raise
