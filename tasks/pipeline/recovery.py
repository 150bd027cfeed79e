"""Recovery from damage to what one manifest holds. A run and `bidwright repair` both use it."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date

from bidwright.storage.errors import DamagedObjectError
from bidwright.storage.ingest.creatives.images import IMAGE_STORE_NAME
from bidwright.storage.ingest.metadata import FILE_NAMES_KEY
from bidwright.storage.ingest.request import UNDATED, get_manifest_name
from bidwright.storage.schemas import INPUT_SCHEMAS
from bidwright.storage.store.manifests import Metadata, Store, parse_key
from bidwright.tasks.creatives import EMBEDDING_STORE_PREFIX
from bidwright.tasks.creatives.recovery import repair_embedding_store, repair_image_store
from bidwright.tasks.handover.history import HANDOVER
from bidwright.tasks.handover.stage import repair_publications
from bidwright.tasks.pipeline.graph import GRAPH, Step
from bidwright.tasks.pipeline.schedule import ATTEMPTS_MANIFEST

KIND_BY_MANIFEST_NAME = {get_manifest_name(kind): kind for kind in INPUT_SCHEMAS}
BOOKKEEPING_PREFIXES = ("failures-", "sources-", ATTEMPTS_MANIFEST)
MAX_LISTED_FILES = 10


@dataclass(frozen=True)
class RequiredInput:
    """A damaged day of input, which only an ingest can restore. `file_names` is empty if no record has them."""

    kind: str
    day: date
    file_names: list[str]

    def __str__(self) -> str:
        files = ", ".join(self.file_names[:MAX_LISTED_FILES]) or "all their files"
        if (omitted_count := len(self.file_names) - MAX_LISTED_FILES) > 0:
            files += f" and {omitted_count:,} more files"
        rows = f"undated {self.kind}" if self.day == UNDATED else f"{self.kind} of {self.day}"
        return f"The stored {rows} are damaged. Ingest {files} again with `bidwright ingest {self.kind}`."


@dataclass
class Recovery:
    """What remains after a recovery: the steps to compute again, the inputs to ingest again, and what was lost."""

    steps: list[Step] = field(default_factory=list)
    required_inputs: list[RequiredInput] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def recover_from_damage(store: Store, key: str) -> Recovery:
    """Restore or invalidate what the damaged object or manifest `key` belongs to. An input is never changed."""
    store, (name, day) = store.refresh_snapshot(), parse_key(key)
    if name in KIND_BY_MANIFEST_NAME:
        return Recovery(required_inputs=[describe_input(store, name, day)])
    if name == HANDOVER:
        return Recovery(notes=repair_publications(store))
    if name in GRAPH:
        # A concurrent run may have replaced the result already.
        if (head := store.find_intact_head(name, day)) and key in (head.key, *(ref.key for ref in head.objects)):
            store.invalidate_manifest(head)
        return Recovery(steps=[Step(day, name)])
    if name == IMAGE_STORE_NAME:
        return Recovery(
            required_inputs=[RequiredInput("creatives", *lost) for lost in repair_image_store(store).items()]
        )
    if name.startswith(EMBEDDING_STORE_PREFIX):
        repair_embedding_store(store, name)
    elif name.startswith(BOOKKEEPING_PREFIXES) and not store.find_intact_head(name, day):
        store.commit_manifest(name, day, "", {}, Metadata())
    return Recovery()


def describe_input(store: Store, name: str, day: date) -> RequiredInput:
    """Return the day of input under the manifest name `name`, with the files that intact records name for it."""
    file_names: set[str] = set()
    if manifest := store.find_last_intact_version(name, day):
        file_names.update(manifest.metadata.get(FILE_NAMES_KEY, ()))
        for object_ref in () if file_names else manifest.tables.get("origins", ()):  # a log of 0.3.0 or earlier
            with suppress(DamagedObjectError):
                file_names.update(*map(json.loads, store.read_parquet(object_ref)["files"].unique().to_pylist()))
    return RequiredInput(KIND_BY_MANIFEST_NAME[name], day, sorted(file_names))
