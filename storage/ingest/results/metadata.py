"""The manifest metadata of ingested results."""

from datetime import date

from pydantic import Field

from bidwright.storage.ingest.metadata import InputMetadata
from bidwright.storage.ingest.request import get_manifest_name
from bidwright.storage.schemas.results import RESULTS
from bidwright.storage.store.manifests import ObjectRef, Store, StoredModel


class Export(StoredModel):
    """One stored file. Without dates, `start` and `first_end` are `date.min`, and `end` is `date.max`.

    Attributes:
        sequence_number: Higher for an export that was ingested later.
        is_replacement: Whether it was ingested with `--replace`.
        network: "Meta", "Google", or empty if unknown.
        source_names: The file's normalized header for each recognized breakdown.
        first_end: The earliest day on which the period of one of its rows ends.
    """

    file_name: str = Field(alias="file")
    object_ref: ObjectRef = Field(alias="part")
    sequence_number: int = Field(alias="arrival")
    is_replacement: bool = Field(alias="replaces")
    network: str
    columns: list[str]
    breakdowns: list[str]
    source_names: dict[str, str] = Field(alias="headers")
    start: date
    end: date
    first_end: date = Field(alias="known_from")

    @property
    def is_dated(self) -> bool:
        return self.end != date.max

    def has_overlap(self, other: "Export") -> bool:
        """Return whether the periods of the two exports share a day."""
        return self.start <= other.end and other.start <= self.end


class ExportsMetadata(InputMetadata):
    """The exports whose last day is the manifest's day."""

    exports: list[Export]


def list_exports(store: Store) -> list[Export]:
    """Return all stored exports, in order of ingest."""
    name = get_manifest_name(RESULTS.name)
    manifests = filter(None, (store.find_manifest(name, day) for day in store.list_days(name)))
    exports = (export for manifest in manifests for export in ExportsMetadata.from_manifest(manifest).exports)
    return sorted(exports, key=lambda export: (export.sequence_number, export.object_ref.digest))
