"""A store of objects that belong to no day and are found by their content, such as images.

New work may refer to any of them, so garbage collection has three steps: mark the manifest, check that no work
is running, and commit. Work that starts in between removes the mark, which makes the commit fail.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date

import pyarrow as pa
from pydantic import Field

from bidwright.storage.store.manifests import Metadata, ObjectRef, Store

_MANIFEST_DAY = date.min


class ContentStoreMetadata(Metadata):
    """`is_collecting` marks a garbage collection in progress."""

    is_collecting: bool = Field(default=False, alias="clearing")


@dataclass(frozen=True)
class ContentStore:
    """The append-only tables under the manifest name `name`."""

    store: Store
    name: str

    @property
    def tables(self) -> dict[str, list[ObjectRef]]:
        head = self.store.get_head(self.name, _MANIFEST_DAY)
        return head.tables if head else {}

    def list_objects(self, table: str) -> list[ObjectRef]:
        """Return the committed objects of `table`."""
        return self.tables.get(table, [])

    def put_object(self, data: bytes | pa.Buffer, row_count: int, suffix: str = "parquet") -> ObjectRef:
        """Write an object. It is not visible until `add_objects` commits it."""
        return self.store.put_object(self.name, _MANIFEST_DAY, data, row_count, suffix=suffix)

    def add_objects(self, **objects_by_table: list[ObjectRef]) -> None:
        """Append objects to their tables, retrying after a concurrent commit."""
        while not self.commit_tables(
            self.tables | {name: self.list_objects(name) + added for name, added in objects_by_table.items()}
        ):
            pass

    def cancel_garbage_collection(self) -> "ContentStore":
        """Cancel any pending garbage collection, and return this store.

        Call it while holding a lease and before the first read. No object is then deleted until the lease is
        released.
        """
        while head := self.store.get_head(self.name, _MANIFEST_DAY):
            if not ContentStoreMetadata.from_manifest(head).is_collecting:
                break
            self.commit_tables(head.tables)
        return self

    def retain_only(self, tables: dict[str, list[ObjectRef]], is_still_safe: Callable[[], bool]) -> None:
        """Replace the tables, unless they changed since this snapshot or `is_still_safe` returns False."""
        if tables != self.tables and self.commit_tables(self.tables, is_collecting=True) and is_still_safe():
            self.commit_tables(tables)

    def drop_damaged_objects(self) -> None:
        """Keep only the intact objects. A damaged manifest is replaced by its last intact version."""
        while True:
            head = self.store.find_intact_head(self.name, _MANIFEST_DAY)
            manifest = head or self.store.find_last_intact_version(self.name, _MANIFEST_DAY)
            tables = manifest.tables if manifest else {}
            intact_tables = {name: list(filter(self.store.is_intact, objects)) for name, objects in tables.items()}
            if (head and intact_tables == tables) or self.commit_tables(intact_tables):
                return

    def commit_tables(self, tables: Mapping[str, list[ObjectRef]], *, is_collecting: bool = False) -> bool:
        """Replace the tables. Returns False if another writer committed first."""
        metadata = ContentStoreMetadata(is_collecting=is_collecting)
        return self.store.commit_manifest(self.name, _MANIFEST_DAY, "", tables, metadata) is not None
