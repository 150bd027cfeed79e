"""Writes messages and progress to standard error."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import TaskID

    from bidwright.tasks.core.executors import ProgressEvent
    from bidwright.tasks.core.outcomes import Outcome

PROGRESS_LINE_INTERVAL_SECONDS = 5


def escape_unprintable(text: str) -> str:
    """Escape unprintable characters, so that input data cannot move the cursor or change colors."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def print_message(message: str, *notes: str) -> None:
    """Print `message` to standard error, with each of `notes` on an indented line below it."""
    lines = "\n  Note: ".join([message, *notes]).split("\n")
    print("\n".join(map(escape_unprintable, lines)), file=sys.stderr, flush=True)


class _TerminalHandler(logging.Handler):
    """Prints outcomes and progress: bars if standard error is a terminal, and periodic lines otherwise."""

    def __init__(self) -> None:
        super().__init__()
        self.progress_bars = None
        self._bar_by_label: dict[str, TaskID] = {}
        self._last_line_time = time.monotonic()
        self._printed_notes: set[str] = set()
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

            columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[count]}")
            self.progress_bars = Progress(
                *columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True, redirect_stdout=False
            )

    def emit(self, record: logging.LogRecord) -> None:
        if event := getattr(record, "progress", None):
            self._update_progress(event)
        elif outcome := getattr(record, "outcome", None):
            self._print_outcome(outcome)
        elif record.levelno >= logging.INFO:
            print_message(self.format(record))

    def _print_outcome(self, outcome: "Outcome") -> None:
        message = str(outcome)
        if outcome.is_blocked:
            message = f"{outcome.day} {outcome.step} blocked: {outcome.message}"
        elif outcome.state == "failed":  # the cause is printed once, when the run ends
            message = message.partition(": ")[0]
        print_message(message, *(note for note in outcome.notes if note not in self._printed_notes))
        self._printed_notes.update(outcome.notes)
        # Row counters have no total, so they end with the next outcome.
        for label in [label for label in self._bar_by_label if label.endswith("rows")]:
            self._remove_bar(label)

    def _update_progress(self, event: "ProgressEvent") -> None:
        label, completed_count, total_count = event
        count = f"{completed_count:,}/{total_count:,}" if total_count else f"{completed_count:,}"
        is_complete = completed_count == total_count
        if not self.progress_bars:
            is_due = time.monotonic() - self._last_line_time >= PROGRESS_LINE_INTERVAL_SECONDS
            if is_due or (is_complete and label.endswith("steps")):
                self._last_line_time = time.monotonic()
                print_message(f"{label}: {count}")
            return
        if label not in self._bar_by_label:
            self._bar_by_label[label] = self.progress_bars.add_task(label, total=total_count or None, count=count)
        self.progress_bars.update(self._bar_by_label[label], completed=completed_count, count=count)
        if is_complete:
            self._remove_bar(label)

    def _remove_bar(self, label: str) -> None:
        assert self.progress_bars
        self.progress_bars.remove_task(self._bar_by_label.pop(label))


@contextmanager
def show_progress() -> Iterator[None]:
    """Print the outcomes, progress and messages of the `bidwright` logger while the block runs."""
    logger, handler = logging.getLogger("bidwright"), _TerminalHandler()
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(handler)
    if handler.progress_bars:
        handler.progress_bars.start()
    try:
        yield
    finally:
        logger.removeHandler(handler)
        if handler.progress_bars:
            handler.progress_bars.stop()
