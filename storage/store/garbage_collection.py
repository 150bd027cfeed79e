"""Garbage collection of the objects that no manifest refers to. It is safe while other work runs.

A writer holds a lease while it works. Only objects that were already garbage when the oldest live lease began
are deleted, by the store's own clock, so a run loses neither its inputs nor its uncommitted output.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import pairwise

from bidwright.storage.errors import DamagedObjectError
from bidwright.storage.store.bucket import Bucket, ObjectInfo
from bidwright.storage.store.leases import acquire_lease, inspect_leases
from bidwright.storage.store.manifests import Store, get_manifest_key, parse_key

# The store may be a directory that also holds a user's own files under data/.
OBJECT_KEY_PATTERN = re.compile(r"data/[^/]+/\d{4}-\d\d-\d\d/[0-9a-f]{32}\.[\w.]+(#\d+)?")


@dataclass(frozen=True)
class PruneResult:
    """The objects and bytes deleted. `pinned_count` unreferenced objects were kept for running work."""

    object_count: int
    byte_count: int
    pinned_count: int


def prune_store(store: Store) -> PruneResult:
    """Delete unreferenced objects and expired leases."""
    bucket = store.bucket
    if bucket.is_absent:
        return PruneResult(0, 0, 0)
    with acquire_lease(bucket) as own_lease:
        # The order matters: the writer of a listed object either holds a lease or has committed by the end,
        # and work that starts later reads nothing older than `versions_before`.
        data_objects = [*bucket.list_objects("data"), *bucket.list_partial_objects("data")]
        versions_before = _list_manifest_versions(bucket)
        cutoff_time, expired_leases = inspect_leases(bucket, own_lease)
        versions_after = _list_manifest_versions(bucket)

        heads, pinned_versions = [], []
        for prefix, versions in versions_after.items():
            earlier_keys = {version.key for version in versions_before.get(prefix, ())}
            heads.append(versions[-1])
            for version, successor in pairwise(versions):
                if successor.key not in earlier_keys or (cutoff_time and successor.modified >= cutoff_time):
                    pinned_versions.append(version)

        current_keys, pinned_keys = (
            _get_referenced_keys(store, items, data_objects) for items in (heads, pinned_versions)
        )
        unused = [
            item for item in data_objects if OBJECT_KEY_PATTERN.fullmatch(item.key) and item.key not in current_keys
        ]
        garbage = [
            item
            for item in unused
            if item.key not in pinned_keys and not (cutoff_time and item.modified >= cutoff_time)
        ]
        bucket.delete_objects([*(item.key for item in garbage), *expired_leases])
    return PruneResult(len(garbage), sum(item.size for item in garbage), len(unused) - len(garbage))


def _list_manifest_versions(bucket: Bucket) -> dict[str, list[ObjectInfo]]:
    """Return the manifests under each `manifests/NAME/DAY` prefix, oldest first."""
    versions: dict[str, dict[str, ObjectInfo]] = {}
    for item in bucket.list_objects("manifests"):
        if key := get_manifest_key(item.key):  # a commit marker stands in for a lost manifest
            versions.setdefault(key.rpartition("/")[0], {})[key] = replace(item, key=key)
    return {prefix: list(item_by_key.values()) for prefix, item_by_key in versions.items()}


def _get_referenced_keys(store: Store, manifests: Sequence[ObjectInfo], data_objects: Sequence[ObjectInfo]) -> set[str]:
    """Return the keys that `manifests` refer to, with all of `data_objects` that a damaged one might refer to."""
    keys: set[str] = set()
    for manifest in manifests:
        try:
            keys.update(object_ref.key for object_ref in store.read_manifest(manifest.key).objects)
        except DamagedObjectError:
            name, day = parse_key(manifest.key)
            prefix = f"data/{name}/" if day == date.min else f"data/{name}/{day}/"  # an undated one spans all days
            keys.update(item.key for item in data_objects if item.key.startswith(prefix))
    return keys
