"""The stored days that an ingest can merge its rows with."""

import functools
from datetime import date, datetime
from zoneinfo import ZoneInfo

from bidwright.storage.ingest.metadata import FILE_NAMES_KEY
from bidwright.storage.parallel import map_in_threads
from bidwright.storage.schemas.base import InputSchema
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import Manifest, Store, get_manifest_key


def list_commit_times(store: Store, name: str) -> dict[date, datetime]:
    """Return when the head of each day of the manifest name `name` was written, by the store's clock."""
    items = (item for item in store.bucket.list_objects(f"manifests/{name}") if get_manifest_key(item.key))
    return {date.fromisoformat(item.key.split("/")[2]): item.modified for item in items}


class IngestSnapshot(Store):
    """A snapshot whose `find_manifest` omits the days of one input kind that must be rebuilt from their files.

    Attributes:
        damaged_days: The days found so far whose manifest or objects are damaged.
        premature_days: The days found so far that an earlier release stored before they began.
    """

    def __init__(self, settings: Settings, schema: InputSchema) -> None:
        super().__init__(settings.store)
        self.damaged_days: set[date] = set()
        self.premature_days: set[date] = set()
        self._schema, self._name = schema, schema.manifest_name or schema.name
        self._timezone = ZoneInfo(settings.timezone)
        self._is_usable = functools.cache(self._check_day)

    def find_manifest(self, name: str, day: date) -> Manifest | None:
        return super().find_manifest(name, day) if name != self._name or self._is_usable(day) else None

    def has_intact_objects(self, manifest: Manifest) -> bool:
        """Read every object of `manifest`, and return whether all match their digests."""
        return all(map_in_threads(self.is_intact, manifest.objects))

    def is_premature(self, head: Manifest) -> bool:
        """Return whether `head` was written before its day began. Only releases without FILE_NAMES_KEY did that."""
        if self._schema.name == "goals" or not head.tables or FILE_NAMES_KEY in head.metadata:
            return False
        return self._commit_times[head.day].astimezone(self._timezone).date() < head.day

    @functools.cached_property
    def _commit_times(self) -> dict[date, datetime]:
        return list_commit_times(self, self._name)

    def _check_day(self, day: date) -> bool:
        if not (head := self.find_intact_head(self._name, day)):
            if day in self.list_days(self._name):
                self.damaged_days.add(day)
            return False
        # An export of results is one object, which is restored by itself and keeps its order among the others.
        if self._schema.name == "results":
            return True
        if self.is_premature(head):
            self.premature_days.add(day)
        elif not self.has_intact_objects(head):
            self.damaged_days.add(day)
        return day not in self.premature_days | self.damaged_days
