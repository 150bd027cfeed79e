"""Immutable data objects, and the manifests that commit them.

    data/NAME/DAY/RANDOM.parquet      never overwritten, so a rerun or a concurrent run cannot corrupt one
    manifests/NAME/DAY/VERSION.json   created last, and only if that version does not exist
    manifests/NAME/DAY/VERSION.commit an empty marker, so that a lost manifest does not expose the version before it

Readers take the highest version, so they see a day's old tables or its new ones, never a mix.
"""

import json
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_jsonable_python

from bidwright.storage.errors import BidwrightError, DamagedObjectError, ObjectNotFoundError, UnavailableError
from bidwright.storage.store.bucket import Bucket

STORE_FORMAT = 1
COMMIT_MARKER_SUFFIX = ".commit"
MANIFEST_KEY_PATTERN = re.compile(r"(manifests/[^/]+/\d{4}-\d\d-\d\d/\d+)\.(json|commit)")
INVALIDATED_FINGERPRINT = "damaged"  # of a version that replaces a result with a damaged object
DIGEST_BLOCK_BYTES = 1 << 18  # part of the store format
REPAIR_HINT = "Run `bidwright repair`."
WHOLE_READ_BYTES = 1 << 20  # below this, one request for a whole object is faster than range requests


class StoredModel(BaseModel):
    """A record in a manifest. A field's stored key is its alias, or else its name.

    Stored keys are part of the store format: to rename a field, keep its old name as the alias.
    """

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class ObjectRef(StoredModel):
    """A reference to one data object.

    Attributes:
        ad_range: The first and last ad index, in tables sorted by ad.
        block_digests: A digest for each DIGEST_BLOCK_BYTES of an object that is read by ranges.
    """

    key: str
    size: int
    row_count: int = Field(alias="rows")
    digest: str
    ad_range: tuple[int, int] | None = Field(default=None, alias="span")
    block_digests: tuple[int, ...] = Field(default=(), exclude_if=lambda digests: not digests)


class Manifest(StoredModel):
    """One version of what `name` (a kind of input, or a stage) holds for a day.

    `metadata` is JSON as stored. Read it with the `from_manifest` method of its `Metadata` class.
    """

    format: int = STORE_FORMAT
    name: str
    day: date
    version: int
    fingerprint: str
    tables: dict[str, list[ObjectRef]]
    metadata: dict[str, Any] = Field(alias="facts")

    @property
    def key(self) -> str:
        return f"manifests/{self.name}/{self.day}/{self.version:06d}.json"

    @property
    def objects(self) -> list[ObjectRef]:
        return [object_ref for objects in self.tables.values() for object_ref in objects]


class Metadata(StoredModel):
    """The small values that a manifest holds beside its tables. Each manifest name has its own subclass."""

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """Parse `manifest.metadata`. Raises DamagedObjectError if a stored key is absent or has the wrong type."""
        try:
            return cls.model_validate(manifest.metadata)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise DamagedObjectError(
                f"The manifest {manifest.key} is damaged: the key {key!r} is missing or invalid. {REPAIR_HINT}",
                manifest.key,
            ) from None


def compute_fingerprint(inputs: object) -> str:
    """Return a hash of `inputs`, which must be serializable as JSON."""
    return xxhash.xxh3_128_hexdigest(json.dumps(to_jsonable_python(inputs), sort_keys=True).encode())


def compute_digest(data: pa.Buffer | bytes) -> str:
    """Return the digest of an object's bytes."""
    return xxhash.xxh3_128_hexdigest(memoryview(data))


def parse_key(key: str) -> tuple[str, date]:
    """Return the manifest name and the day in the key of a data object or a manifest."""
    _, name, day, _ = key.split("/")
    return name, date.fromisoformat(day)


def get_manifest_key(listed_key: str) -> str | None:
    """Return the key of the manifest that `listed_key` is or marks, or None for any other file."""
    match = MANIFEST_KEY_PATTERN.fullmatch(listed_key)
    return f"{match[1]}.json" if match else None


def encode_parquet(table: pa.Table, **options: Any) -> pa.Buffer:
    """Return `table` as compressed Parquet. `options` are those of `pq.write_table`."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **{"compression": "zstd", **options})
    return sink.getvalue()


def encode_uncompressed_parquet(
    table: pa.Table, dictionary_columns: Sequence[str] = (), row_group_starts: Sequence[int] = (), **options: Any
) -> pa.Buffer:
    """Return `table` as plain Parquet with no needless null markers, which decodes at the speed of a copy.

    Args:
        dictionary_columns: The columns to dictionary-encode.
        row_group_starts: The rows, after the first, at which a new row group starts.
        options: Further options of `pq.ParquetWriter`.
    """
    fields = [field.with_nullable(table[field.name].null_count > 0) for field in table.schema]
    fast_options = {
        "compression": "none",
        "use_dictionary": list(dictionary_columns),
        "write_statistics": False,
        "write_batch_size": 1 << 15,
        "max_rows_per_page": 1 << 15,
    }
    table, sink = pa.Table.from_arrays(table.columns, schema=pa.schema(fields)), pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, **(fast_options | options)) as writer:
        for start, end in pairwise([0, *row_group_starts, len(table)]):
            writer.write_table(table[start:end], row_group_size=max(end - start, 1))
    return sink.getvalue()


class Store:
    """A snapshot of the store. Each name's manifests are listed once, so a step sees one state of its inputs."""

    def __init__(self, location: str) -> None:
        self.bucket = Bucket(location)
        self._head_keys_by_name: dict[str, dict[date, str]] = {}
        self._manifest_cache: dict[str, Manifest] = {}

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        return Store, (self.bucket.location,)

    def refresh_snapshot(self) -> "Store":
        """Return a new snapshot. It shares the cache of manifests, which never change."""
        store = Store(self.bucket.location)
        store._manifest_cache = self._manifest_cache
        return store

    def list_names(self) -> list[str]:
        """Return every name that has a manifest."""
        keys = (item.key for item in self.bucket.list_objects("manifests"))
        return sorted({parse_key(key)[0] for key in keys if get_manifest_key(key)})

    def list_nonempty_days(self, name: str) -> list[date]:
        """Return the days on which `name` has tables."""
        return [day for day in self._list_head_keys(name) if self.find_manifest(name, day)]

    def list_days(self, name: str) -> list[date]:
        """Return the days on which `name` has a manifest, without reading any."""
        return sorted(self._list_head_keys(name))

    def get_head(self, name: str, day: date) -> Manifest | None:
        """Return the latest version of the manifest of `name` for `day`, or None.

        Raises DamagedObjectError if that version is damaged or invalidated. It never returns an earlier version.
        """
        if not (key := self._list_head_keys(name).get(day)):
            return None
        if (head := self.read_manifest(key)).fingerprint == INVALIDATED_FINGERPRINT:
            raise DamagedObjectError(f"The {name} result of {day} was damaged. Run that stage again.", key)
        return head

    def find_intact_head(self, name: str, day: date) -> Manifest | None:
        """Like `get_head`, but return None for a damaged manifest. For a caller that will supersede the head."""
        try:
            return self.get_head(name, day)
        except DamagedObjectError:
            return None

    def find_last_intact_version(self, name: str, day: date) -> Manifest | None:
        """Return the latest version that is not damaged. It may be outdated, so use it only for recovery."""
        for item in reversed(self.bucket.list_objects(f"manifests/{name}/{day}")):
            with suppress(DamagedObjectError):
                if item.key == get_manifest_key(item.key):
                    return self.read_manifest(item.key)
        return None

    def invalidate_manifest(self, head: Manifest) -> None:
        """Supersede this snapshot's `head` with a version that reads as damaged until the day is computed again."""
        self.commit_manifest(head.name, head.day, INVALIDATED_FINGERPRINT, {}, Metadata())

    def find_manifest(self, name: str, day: date) -> Manifest | None:
        """Return the head, or None if there is none or a replacement has emptied the day."""
        manifest = self.get_head(name, day)
        return manifest if manifest and manifest.tables else None

    def read_manifest(self, key: str) -> Manifest:
        """Return the manifest at `key`."""
        if key not in self._manifest_cache:
            try:
                content = json.loads(self.bucket.get_object(key).to_pybytes())
                if content["format"] > STORE_FORMAT:
                    raise BidwrightError(
                        f"{self.bucket.get_address(key)} was written by a later Bidwright. Upgrade to read it."
                    )
                # Manifests of 0.3.0 and earlier have no checksum.
                if "checksum" in content and content.pop("checksum") != compute_fingerprint(content):
                    raise self.make_damaged_error(key)
                self._manifest_cache[key] = Manifest.model_validate(content)
            except (ValueError, KeyError, TypeError, ObjectNotFoundError):
                raise self.make_damaged_error(key) from None
        return self._manifest_cache[key]

    def commit_manifest(
        self, name: str, day: date, fingerprint: str, tables: Mapping[str, list[ObjectRef]], metadata: BaseModel
    ) -> Manifest | None:
        """Create the version after this snapshot's head, even a damaged one.

        Returns None if another writer created that version first.
        """
        self.find_intact_head(name, day)  # raises if the head has a later store format
        head_key = self._list_head_keys(name).get(day)
        manifest = Manifest(
            name=name,
            day=day,
            version=int(PurePosixPath(head_key).stem) + 1 if head_key else 1,
            fingerprint=fingerprint,
            tables=dict(tables),
            metadata=to_jsonable_python(metadata, inf_nan_mode="null"),
        )
        self.bucket.sync_objects([object_ref.key for object_ref in manifest.objects])
        content = json.loads(manifest.model_dump_json())
        content["checksum"] = compute_fingerprint(content)
        if not self.bucket.create_object(manifest.key, json.dumps(content, separators=(",", ":")).encode()):
            self._head_keys_by_name.pop(name, None)
            return None
        self.bucket.put_object(manifest.key.removesuffix(".json") + COMMIT_MARKER_SUFFIX, b"")
        self._manifest_cache[manifest.key] = manifest
        self._list_head_keys(name)[day] = manifest.key
        return manifest

    def put_object(
        self,
        name: str,
        day: date,
        data: pa.Buffer | bytes,
        row_count: int,
        *,
        ad_range: tuple[int, int] | None = None,
        suffix: str = "parquet",
        reusable: Iterable[ObjectRef] = (),
        is_read_by_range: bool = False,
    ) -> ObjectRef:
        """Write a data object, or return an intact one in `reusable` that has the same bytes."""
        digest = compute_digest(data)
        for object_ref in reusable:
            if object_ref.digest == digest and self.is_intact(object_ref):
                return object_ref
        key = f"data/{name}/{day}/{uuid.uuid4().hex}.{suffix}"
        self.bucket.put_object(key, data)
        block_digests = _compute_block_digests(data) if is_read_by_range else ()
        return ObjectRef(
            key=key, size=len(data), row_count=row_count, digest=digest, ad_range=ad_range, block_digests=block_digests
        )

    def put_table(self, name: str, day: date, table: pa.Table, reusable: Iterable[ObjectRef] = ()) -> list[ObjectRef]:
        """Write `table` as one Parquet object."""
        return [self.put_object(name, day, encode_parquet(table), table.num_rows, reusable=reusable)]

    def delete_objects(self, objects: Iterable[ObjectRef]) -> None:
        """Delete objects that no manifest refers to."""
        self.bucket.delete_objects([object_ref.key for object_ref in objects])

    def get_object(self, object_ref: ObjectRef) -> pa.Buffer:
        """Return an object's bytes. Raises DamagedObjectError if it is missing or does not match its digest."""
        try:
            if self.bucket.local_directory:
                data = self.bucket.open_object(object_ref.key, object_ref.size).read_buffer()
            else:
                data = self.bucket.get_object(object_ref.key)
        except ObjectNotFoundError:
            raise self.make_damaged_error(object_ref.key) from None
        if compute_digest(data) != object_ref.digest:
            raise self.make_damaged_error(object_ref.key)
        return data

    def get_range(self, object_ref: ObjectRef, start: int, length: int) -> pa.Buffer:
        """Return `length` verified bytes from `start`. An object without `block_digests` is read whole."""
        if not object_ref.block_digests:
            return self.get_object(object_ref).slice(start, length)
        first_block, end_block = start // DIGEST_BLOCK_BYTES, -(-(start + length) // DIGEST_BLOCK_BYTES)
        offset = first_block * DIGEST_BLOCK_BYTES
        try:
            file = self.bucket.open_object(object_ref.key, object_ref.size)
            file.seek(min(offset, file.size()))
            data = file.read_buffer((end_block - first_block) * DIGEST_BLOCK_BYTES)
        except UnavailableError:  # a server also rejects a range beyond the end of a truncated object
            return self.get_object(object_ref).slice(start, length)
        if _compute_block_digests(data) != object_ref.block_digests[first_block:end_block]:
            raise self.make_damaged_error(object_ref.key)
        return data.slice(start - offset, length)

    def is_intact(self, object_ref: ObjectRef) -> bool:
        """Read a whole object, and return whether it exists and matches its digest."""
        try:
            self.get_object(object_ref)
        except DamagedObjectError:
            return False
        return True

    def open_parquet(self, object_ref: ObjectRef) -> pq.ParquetFile:
        """Fetch and verify a whole object, and open it."""
        return pq.ParquetFile(pa.BufferReader(self.get_object(object_ref)), pre_buffer=False)

    def read_parquet(self, object_ref: ObjectRef, columns: Sequence[str] | None = None) -> pa.Table:
        """Return an object's table, with those of `columns` that it has."""
        file = self.open_parquet(object_ref)
        return file.read(_select_present_columns(file, columns), use_threads=False)

    def iter_row_groups(self, object_ref: ObjectRef, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Verify an object, and yield each row group with those of `columns` that it has."""
        file = self.open_parquet(object_ref)
        present_columns = _select_present_columns(file, columns)
        for group_index in range(file.num_row_groups):
            yield file.read_row_group(group_index, present_columns, use_threads=False)

    def read_table(self, manifest: Manifest, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        """Return all objects of the table `name` in `manifest` as one table."""
        return pa.concat_tables(self.read_parquet(object_ref, columns) for object_ref in manifest.tables[name])

    def _list_head_keys(self, name: str) -> dict[date, str]:
        if name not in self._head_keys_by_name:
            keys = filter(None, (get_manifest_key(item.key) for item in self.bucket.list_objects(f"manifests/{name}")))
            self._head_keys_by_name[name] = {date.fromisoformat(key.split("/")[2]): key for key in keys}
        return self._head_keys_by_name[name]

    def make_damaged_error(self, key: str) -> DamagedObjectError:
        """Return the error for an object or manifest that fails verification."""
        return DamagedObjectError(f"{self.bucket.get_address(key)} is damaged or missing. {REPAIR_HINT}", key)


def _compute_block_digests(data: pa.Buffer | bytes) -> tuple[int, ...]:
    view, offsets = memoryview(data), range(0, len(data), DIGEST_BLOCK_BYTES)
    return tuple(xxhash.xxh3_64_intdigest(view[offset : offset + DIGEST_BLOCK_BYTES]) for offset in offsets)


def _select_present_columns(file: pq.ParquetFile, columns: Sequence[str] | None) -> list[str] | None:
    names = file.schema_arrow.names
    return None if columns is None else [name for name in columns if name in names]
