"""Control of the current day, and of the times at which files appear to have been written."""

import os
from datetime import UTC, datetime, time

from bidwright.tasks.core import days


def set_today(monkeypatch, day):
    """Make `get_today` return `day`, in this process."""
    monkeypatch.setattr(days, "_get_current_time", lambda: datetime.combine(day, time(12), UTC))


def set_modified_day(directory, day):
    """Set the modification time of every file under `directory` to noon of `day`."""
    timestamp = datetime.combine(day, time(12), UTC).timestamp()
    for path in directory.rglob("*"):
        os.utime(path, (timestamp, timestamp))
