"""What the store records about the files under `[sources]`."""

import re
from collections.abc import Collection, Iterable
from datetime import date

from pydantic import Field, RootModel

from bidwright.storage.ingest.creatives.images import IMAGE_STORE_NAME
from bidwright.storage.ingest.request import get_manifest_name
from bidwright.storage.ingest.snapshot import list_commit_times
from bidwright.storage.schemas.base import InputSchema
from bidwright.storage.store.manifests import Store, StoredModel

# The names that Spark, Delta and pyarrow give to the parts of a data set, which differ in each run.
_PART_NAME_PATTERN = re.compile(r"part[-_]\d+[-_].+|(\d+-)?[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}-\d+\..+")


class SourceRecord(StoredModel):
    """The version of a source file that was last ingested, and the days that it contained.

    Attributes:
        fingerprint: A hash of `version`, and of the settings with which the file was read.
    """

    fingerprint: str = Field(alias="stamp")
    days: list[date]
    version: str = ""


SourceRecords = RootModel[dict[str, SourceRecord]]  # by file name


def read_records(store: Store, kind: str, day: date) -> dict[str, SourceRecord]:
    """Return the records of the files named for `day`. If they are damaged, every file counts as new."""
    head = store.find_intact_head(f"sources-{kind}", day)
    return SourceRecords.model_validate(head.metadata).root if head else {}


def commit_records(store: Store, kind: str, day: date, records: dict[str, SourceRecord]) -> None:
    """Store the records of the files named for `day`."""
    store.commit_manifest(f"sources-{kind}", day, "", {}, SourceRecords(records))


def find_superseded_parts(removed_names: Iterable[str], new_names: Iterable[str]) -> frozenset[str]:
    """Return those of `removed_names` that are parts of a data set whose directory has parts in `new_names`."""

    def get_part_directory(name: str) -> str | None:
        directory, _, base_name = name.rpartition("/")
        return directory if _PART_NAME_PATTERN.fullmatch(base_name) else None

    directories = set(map(get_part_directory, new_names)) - {None}
    return frozenset(name for name in removed_names if get_part_directory(name) in directories)


def find_damaged_days(
    store: Store, schema: InputSchema, days: Collection[date], failure_text: str, *, verify_all: bool
) -> set[date]:
    """Return those of `days` whose stored input is damaged.

    Unless `verify_all`, an object is read only if a listing shows a change, or if `failure_text` has its key.
    """
    name, damaged_days = get_manifest_name(schema.name), set()
    commit_times = list_commit_times(store, name)
    prefixes = [f"data/{name}"] if schema.fits_in_memory else [f"data/{name}/{day}" for day in days]
    listing = {item.key: item for prefix in prefixes for item in store.bucket.list_objects(prefix)}
    if schema.name == "creatives" and (verify_all or f"/{IMAGE_STORE_NAME}/" in failure_text):
        return set(days)  # images belong to no day, and an ingest verifies those that its rows use
    for day in days:
        if day not in commit_times or not (head := store.find_intact_head(name, day)):
            damaged_days.add(day)
            continue
        for object_ref in head.objects:
            item = listing.get(object_ref.key)
            is_changed = not item or item.size != object_ref.size or item.modified > commit_times[day]
            if (verify_all or is_changed or object_ref.key in failure_text) and not store.is_intact(object_ref):
                damaged_days.add(day)
    return damaged_days
