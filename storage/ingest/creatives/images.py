"""The store's content-addressed copies of images, so that workers never need the source files.

Images are concatenated into pack objects. The catalog maps each source file to a digest and a byte range.
"""

import functools
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from datetime import date
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from bidwright.storage.errors import MissingDataError
from bidwright.storage.ingest.creatives.files import (
    ImageFile,
    describe_problem,
    inspect_image,
    list_directory,
    read_image,
)
from bidwright.storage.parallel import map_in_threads
from bidwright.storage.store.content_store import ContentStore, ContentStoreMetadata
from bidwright.storage.store.manifests import ObjectRef, Store, encode_parquet

IMAGE_STORE_NAME = "creative-images"
PACK_BYTES = 16 << 20
# In stored tables, `content` is an image's digest and `stamp` is its file's version.
CATALOG_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("address", "stamp", "content", "key")]
    + [("start", pa.int64()), ("length", pa.int64())]
)


class ImageLocation(NamedTuple):
    """The byte range of an image in the pack object `key`."""

    key: str
    start: int
    length: int


class CatalogEntry(NamedTuple):
    """A source file that was copied. If an address has several entries, the last is current."""

    address: str
    file_version: str
    digest: str
    location: ImageLocation


class ImageResult(NamedTuple):
    """The digest of a stored image, or the reason why it could not be stored."""

    digest: str | None
    problem: str | None = None


def open_image_store(store: Store) -> ContentStore:
    """Return the content store of the images, after cancelling any pending garbage collection of it."""
    return ContentStore(store, IMAGE_STORE_NAME).cancel_garbage_collection()


def locate_images(store: Store, digests: pa.Array) -> list[ImageLocation]:
    """Return the location of each of `digests`, which must all be stored."""
    catalog = _read_catalog(open_image_store(store), ["content", "key", "start", "length"])
    matches = catalog.take(pc.index_in(digests, catalog["content"]))
    if lost_count := matches["content"].null_count:
        raise MissingDataError(
            f"{lost_count:,} image(s) were lost from {store.bucket.get_address(f'data/{IMAGE_STORE_NAME}/')}. "
            "Ingest the files of creatives again, with their images."
        )
    return list(map(ImageLocation, *matches.drop_columns("content").to_pydict().values()))


def store_images(store: Store, addresses: Sequence[str]) -> list[ImageResult]:
    """Copy new and changed files into the store, and return one result for each of `addresses`."""
    image_store = open_image_store(store)
    entries = _read_entries(image_store)
    results, changed_files = _find_changes(addresses, {entry.address: entry for entry in entries})
    locations, packs, new_entries = {entry.digest: entry.location for entry in entries}, [], []
    for batch in map_in_threads(_read_files, _iter_batches(changed_files)):
        results |= {file.address: result for file, result, _ in batch}
        images = [(file, digest, data) for file, (digest, _), data in batch if digest]
        if new_images := {digest: data for _, digest, data in images if digest not in locations}:
            packs.append(_put_pack(image_store, new_images, locations))
        for file, digest, _ in images:
            new_entries.append(CatalogEntry(file.address, file.version, digest, locations[digest]))
    if new_entries:
        image_store.add_objects(packs=packs, catalogue=[_put_catalog(image_store, new_entries)])
    return [results[address] for address in addresses]


def drop_damaged_images(store: Store, addresses: Sequence[str]) -> bool:
    """Remove damaged catalogs, and the damaged packs of `addresses`, and copy their images again where they exist.

    Returns whether anything was damaged.
    """
    if store.list_days(IMAGE_STORE_NAME) and not store.find_intact_head(IMAGE_STORE_NAME, date.min):
        store.commit_manifest(IMAGE_STORE_NAME, date.min, "", {}, ContentStoreMetadata())
        return True
    image_store = open_image_store(store)
    catalogs = list(filter(store.is_intact, image_store.list_objects("catalogue")))
    entries, requested_addresses = _read_entries(image_store, catalogs), set(addresses)
    used_keys = {entry.location.key for entry in entries if entry.address in requested_addresses}
    packs = image_store.list_objects("packs")
    damaged_keys = {pack.key for pack in packs if pack.key in used_keys and not store.is_intact(pack)}
    if not damaged_keys and catalogs == image_store.list_objects("catalogue"):
        return False
    retained = [entry for entry in entries if entry.location.key not in damaged_keys]
    retained_keys = {entry.location.key for entry in retained}
    tables = {
        "packs": [pack for pack in packs if pack.key in retained_keys],
        "catalogue": [_put_catalog(image_store, retained)] if retained else [],
    }
    image_store.retain_only(tables, lambda: True)
    store_images(store, [entry.address for entry in entries if entry.address and entry.location.key in damaged_keys])
    return True


def filter_images(image_store: ContentStore, used_digests: Container[str]) -> dict[str, list[ObjectRef]]:
    """Return the tables of `image_store` with only `used_digests`. Partly used packs are rewritten."""
    entries = _read_entries(image_store)
    locations = {entry.digest: entry.location for entry in entries if entry.digest in used_digests}
    ranges_by_pack: defaultdict[str, dict[str, slice]] = defaultdict(dict)
    for digest, (key, start, length) in locations.items():
        ranges_by_pack[key][digest] = slice(start, start + length)
    packs = []
    for pack in image_store.list_objects("packs"):
        if len(ranges := ranges_by_pack[pack.key]) == pack.row_count:
            packs.append(pack)
        elif ranges:
            data = image_store.store.get_object(pack).to_pybytes()
            images = {digest: data[byte_range] for digest, byte_range in ranges.items()}
            packs.append(_put_pack(image_store, images, locations))
    if packs == image_store.list_objects("packs"):
        return image_store.tables
    # Clear superseded addresses, or deleting an address's current image would make an older one current.
    current_digests = {entry.address: entry.digest for entry in entries}
    entries = [
        CatalogEntry(address if current_digests[address] == digest else "", version, digest, locations[digest])
        for address, version, digest, _ in entries
        if digest in locations
    ]
    return {"packs": packs, "catalogue": [_put_catalog(image_store, entries)]} if entries else {}


def _find_changes(
    addresses: Sequence[str], entries: Mapping[str, CatalogEntry]
) -> tuple[dict[str, ImageResult], list[ImageFile]]:
    """Return the results that need no read, by address, and the files that must be read."""
    results, changed_files, list_cached = {}, [], functools.cache(list_directory)
    for address in dict.fromkeys(addresses):
        entry = entries.get(address)
        try:
            file = inspect_image(address, list_cached)
        except FileNotFoundError:  # the stored copy remains valid after its source is deleted
            results[address] = ImageResult(entry.digest) if entry else ImageResult(None, "is missing")
        except (OSError, ValueError) as error:
            results[address] = ImageResult(None, describe_problem(error))
        else:
            if entry and entry.file_version == file.version:
                results[address] = ImageResult(entry.digest)
            else:
                changed_files.append(file)
    return results, changed_files


def _iter_batches(files: list[ImageFile]) -> Iterator[list[ImageFile]]:
    start = batch_bytes = 0
    for end, file in enumerate(files, 1):
        if (batch_bytes := batch_bytes + file.size) >= PACK_BYTES or end == len(files):
            yield files[start:end]
            start, batch_bytes = end, 0


def _read_files(files: list[ImageFile]) -> list[tuple[ImageFile, ImageResult, bytes]]:
    return [
        (file, ImageResult(xxhash.xxh3_128_hexdigest(data)), data)
        if isinstance(data := read_image(file.address), bytes)
        else (file, ImageResult(None, data), b"")
        for file in files
    ]


def _put_pack(image_store: ContentStore, images: Mapping[str, bytes], locations: dict[str, ImageLocation]) -> ObjectRef:
    """Write `images` as one object, and record each in `locations`. Both are keyed by digest."""
    pack, start = image_store.put_object(b"".join(images.values()), len(images), "images"), 0
    for digest, data in images.items():
        locations[digest] = ImageLocation(pack.key, start, len(data))
        start += len(data)
    return pack


def _put_catalog(image_store: ContentStore, entries: list[CatalogEntry]) -> ObjectRef:
    rows = ((address, version, digest, *location) for address, version, digest, location in entries)
    table = pa.table(list(zip(*rows, strict=True)), schema=CATALOG_SCHEMA)
    return image_store.put_object(encode_parquet(table), len(entries))


def _read_entries(image_store: ContentStore, catalogs: list[ObjectRef] | None = None) -> list[CatalogEntry]:
    columns = _read_catalog(image_store, CATALOG_SCHEMA.names, catalogs).to_pydict()
    addresses, versions, digests, *location_columns = columns.values()
    return list(map(CatalogEntry, addresses, versions, digests, map(ImageLocation, *location_columns)))


def _read_catalog(image_store: ContentStore, columns: list[str], catalogs: list[ObjectRef] | None = None) -> pa.Table:
    objects = image_store.list_objects("catalogue") if catalogs is None else catalogs
    tables = map_in_threads(lambda object_ref: image_store.store.read_parquet(object_ref, columns), objects)
    return pa.concat_tables([CATALOG_SCHEMA.empty_table().select(columns), *tables])
