"""Removal of unreferenced images and embeddings from their content stores, so that `prune` deletes them."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.errors import DamagedObjectError
from bidwright.storage.ingest.creatives.images import IMAGE_STORE_NAME, filter_images
from bidwright.storage.ingest.creatives.prepare import INPUT_MANIFEST_NAME
from bidwright.storage.store.content_store import ContentStore
from bidwright.storage.store.leases import acquire_lease, is_only_lease
from bidwright.storage.store.manifests import Manifest, ObjectRef, Store, encode_uncompressed_parquet
from bidwright.tasks.creatives import EMBEDDING_STORE_PREFIX, CreativesMetadata


def collect_image_garbage(store: Store) -> None:
    """Remove what no input row or run refers to. Stops if other work holds a lease, or on any damage."""
    store = store.refresh_snapshot()
    if not store.list_days(IMAGE_STORE_NAME):
        return
    with acquire_lease(store.bucket) as lease_key, suppress(DamagedObjectError):
        inputs, runs = roots = _list_roots(store)

        def is_safe() -> bool:
            # Check the leases first: work whose lease has ended has already committed.
            return is_only_lease(store.bucket, lease_key) and _list_roots(store.refresh_snapshot()) == roots

        if not is_safe():
            return
        # A stale run still needs the images of its own designs, for the report and for scoring.
        tables = [day.tables["creatives"] for day in inputs] + [run.tables["designs"] for run in runs]
        used_digests = pa.array([], pa.string())
        for object_ref in (object_ref for objects in tables for object_ref in objects):
            digests = store.read_parquet(object_ref, ["content"])["content"]
            used_digests = pc.unique(pa.chunked_array([used_digests, *digests.chunks]))

        image_store = ContentStore(store, IMAGE_STORE_NAME)
        image_store.retain_only(filter_images(image_store, set(used_digests.to_pylist())), is_safe)
        used_names = {CreativesMetadata.from_manifest(run).embedding_store_name for run in runs}
        for name in store.list_names():
            if name.startswith(EMBEDDING_STORE_PREFIX):
                embedding_store = ContentStore(store, name)
                retained = _filter_embeddings(embedding_store, used_digests) if name in used_names else {}
                embedding_store.retain_only(retained, is_safe)


def _list_roots(store: Store) -> tuple[list[Manifest], list[Manifest]]:
    """Return the manifests that can refer to images: those of the input, and those of the stage."""
    inputs, runs = (
        [manifest for day in store.list_days(name) if (manifest := store.find_manifest(name, day))]
        for name in (INPUT_MANIFEST_NAME, "creatives")
    )
    return inputs, runs


def _filter_embeddings(embedding_store: ContentStore, used_digests: pa.Array) -> dict[str, list[ObjectRef]]:
    objects, store = [], embedding_store.store
    for object_ref in embedding_store.list_objects("embeddings"):
        is_used = pc.is_in(store.read_parquet(object_ref, ["content"])["content"], used_digests)
        if pc.all(is_used).as_py():
            objects.append(object_ref)
        elif len(table := store.read_parquet(object_ref).filter(is_used)):
            objects.append(embedding_store.put_object(encode_uncompressed_parquet(table), len(table)))
    return embedding_store.tables | {"embeddings": objects}
