"""Checks of a staged day against the calendar and against the stored day that it would supersede."""

import shlex
from collections.abc import Collection
from contextlib import suppress
from datetime import date

from bidwright.storage.errors import DamagedObjectError, InvalidInputError
from bidwright.storage.ingest.metadata import InputMetadata
from bidwright.storage.ingest.request import UNDATED, IngestRequest, ObjectWriter, StagedDay
from bidwright.storage.store.manifests import Manifest

MIN_RETAINED_SHARE = 0.5
MAX_LISTED_FILES = 10


class ReplacementError(InvalidInputError):
    """A replacement would drop most of a stored day."""


def describe_files(names: Collection[str]) -> str:
    """Return the first of `names` in order, and the count of the others."""
    omitted_count = len(names) - MAX_LISTED_FILES
    return ", ".join(sorted(names)[:MAX_LISTED_FILES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def validate_not_future(request: IngestRequest) -> None:
    """Reject the files of `request`, once they are read, if one has rows dated after `request.today`."""
    for name, days in request.days_by_file.items():
        if request.schema.name != "goals" and days and max(days) > request.today:
            raise InvalidInputError(
                f"{name} has rows dated {max(days)}, which is in the future: today is {request.today}. Correct "
                "the dates or --day, or check the `timezone` setting and this machine's clock."
            )


def validate_retained_rows(request: IngestRequest, day: date, old_row_count: int, new_row_count: int) -> None:
    """Reject a replacement that drops most rows of `day`, unless `request.force` is set or `day` is in the future."""
    if request.force or day > request.today or new_row_count >= MIN_RETAINED_SHARE * old_row_count:
        return
    names, kind = [file.name for file in request.files], request.schema.name
    fix = "Check the files, or omit --replace to add their rows. If the drop is intended, add --force."
    if request.replace_by_source:
        command = shlex.join(["bidwright", "ingest", kind, names[0], "--force"])
        fix = f"Restore the complete export. If the drop is intended, run `{command}`."
    raise ReplacementError(
        f"{describe_files(names)} would cut {_describe_day(kind, day)} from {old_row_count:,} rows to "
        f"{new_row_count:,}, so nothing was changed. {fix}"
    )


def validate_rebuilt_day(request: IngestRequest, writer: ObjectWriter, staged: StagedDay) -> None:
    """Reject the rebuild of a damaged day if `request` lacks some of the files that the day came from."""
    head = writer.store.find_intact_head(writer.manifest_name, staged.day)
    if request.replace or (head and head.fingerprint == staged.fingerprint):
        return
    is_goals = request.schema.name == "goals"
    # The source records name the files of a day whose manifest is lost. Otherwise an earlier version names some.
    has_all_files = request.replace_by_source and not is_goals
    if not (manifest := head or (None if has_all_files else _find_earlier_version(writer, staged.day))):
        return
    stored, given_names = InputMetadata.from_manifest(manifest), {file.name for file in request.files}
    if is_goals:  # stored goals keep the limits that later versions of their files omit
        is_complete = not head and stored.row_count <= staged.metadata.row_count
    elif stored.file_names:
        is_complete = {*stored.file_names} <= given_names | request.replaced_files
    else:
        is_complete = not head or stored.row_count == staged.metadata.row_count
    if not is_complete:
        needed = describe_files({*stored.file_names, *(() if head else given_names)})
        raise DamagedObjectError(
            f"The store's copy of {_describe_day(request.schema.name, staged.day)} is damaged, and these files "
            f"alone do not restore it. Ingest all of its original files in one command: "
            f"{needed if stored.file_names else f'it had {stored.row_count:,} rows'}. "
            "To keep only the rows of the files that you name, add --replace.",
            manifest.key,
        )


def _find_earlier_version(writer: ObjectWriter, day: date) -> Manifest | None:
    for item in reversed(writer.store.bucket.list_objects(f"manifests/{writer.manifest_name}/{day}")):
        with suppress(DamagedObjectError):
            return writer.store.read_manifest(item.key)
    return None


def _describe_day(kind: str, day: date) -> str:
    return f"the undated {kind}" if day == UNDATED else f"the {kind} of {day}"
