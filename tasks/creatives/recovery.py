"""Recovery of the content stores of images and embeddings from damage."""

from contextlib import suppress
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.errors import DamagedObjectError
from bidwright.storage.ingest.creatives.files import resolve_image_address
from bidwright.storage.ingest.creatives.images import IMAGE_STORE_NAME, store_images
from bidwright.storage.ingest.creatives.prepare import INPUT_MANIFEST_NAME
from bidwright.storage.store.content_store import ContentStore
from bidwright.storage.store.manifests import Store, encode_parquet
from bidwright.tasks.creatives import CreativesMetadata


def repair_embedding_store(store: Store, name: str) -> None:
    """Drop the damaged objects, and invalidate the latest run, so that its rerun embeds their images again."""
    ContentStore(store, name).drop_damaged_objects()
    for day in store.list_days("creatives")[-1:]:
        with suppress(DamagedObjectError):
            run = store.find_manifest("creatives", day)
            if run and CreativesMetadata.from_manifest(run).embedding_store_name == name:
                store.invalidate_manifest(run)


def repair_image_store(store: Store) -> dict[date, list[str]]:
    """Drop the damaged objects, and copy their images again from the source files.

    Returns:
        For each day of input, the addresses of the images that could not be restored.
    """
    image_store = ContentStore(store, IMAGE_STORE_NAME)
    image_store.drop_damaged_objects()
    _drop_dangling_entries(image_store)
    addresses = sorted({address for addresses in list_lost_images(store).values() for address in addresses})
    store_images(store, addresses)
    return list_lost_images(store)


def list_lost_images(store: Store) -> dict[date, list[str]]:
    """Return, for each intact day of input, the addresses of its images that the image store does not list."""
    catalog_objects = ContentStore(store, IMAGE_STORE_NAME).list_objects("catalogue")
    stored_digests = {None}.union(*(store.read_parquet(ref)["content"].to_pylist() for ref in catalog_objects))
    addresses_by_day = {}
    for day in store.list_days(INPUT_MANIFEST_NAME):
        with suppress(DamagedObjectError):
            if manifest := store.find_manifest(INPUT_MANIFEST_NAME, day):
                rows = store.read_table(manifest, "creatives", ["image", "file", "content"]).to_pylist()
                lost_rows = (row for row in rows if row["content"] not in stored_digests)
                if addresses := {resolve_image_address(row["image"], row["file"]) for row in lost_rows}:
                    addresses_by_day[day] = sorted(addresses)
    return addresses_by_day


def _drop_dangling_entries(image_store: ContentStore) -> None:
    """Remove the catalog entries whose pack is not in the store, so that an ingest copies their files again."""
    while catalog_objects := image_store.list_objects("catalogue"):
        catalog = pa.concat_tables(map(image_store.store.read_parquet, catalog_objects))
        pack_keys = pa.array([pack.key for pack in image_store.list_objects("packs")], pa.string())
        entries = catalog.filter(pc.is_in(catalog["key"], pack_keys))
        if len(entries) == len(catalog):
            return
        objects = [image_store.put_object(encode_parquet(entries), len(entries))] if len(entries) else []
        image_store.commit_tables(image_store.tables | {"catalogue": objects})
