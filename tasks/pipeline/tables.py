"""Look-up of published tables. It imports no analysis, so that `bidwright show` starts quickly."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date

import pyarrow as pa

from bidwright.storage.errors import MissingDataError
from bidwright.storage.store.manifests import Manifest, Store
from bidwright.tasks import bids, context, creatives, curves, evaluation, gate, results, study
from bidwright.tasks.core.stage import get_published_manifest

STAGE_BY_TABLE = {
    **dict.fromkeys(curves.TABLES, "curves"),
    **dict.fromkeys(bids.TABLES, "bids"),
    **dict.fromkeys(evaluation.TABLES, "evaluation"),
    **dict.fromkeys(gate.TABLES, "gate"),
    **dict.fromkeys(results.TABLES, "results"),
    **dict.fromkeys(creatives.TABLES, "creatives"),
    **dict.fromkeys(context.TABLES, "context"),
    **dict.fromkeys(study.TABLES, "study"),
}


@dataclass(frozen=True)
class PublishedTable:
    """The table `name` of a stage's manifest."""

    store: Store
    manifest: Manifest
    name: str

    @property
    def row_count(self) -> int:
        return sum(object_ref.row_count for object_ref in self.manifest.tables[self.name])

    def iter_batches(self) -> Iterator[pa.Table]:
        """Yield the table one object at a time, with dictionary columns decoded to strings."""
        for object_ref in self.manifest.tables[self.name]:
            table = self.store.read_parquet(object_ref)
            fields = [
                pa.field(field.name, field.type.value_type if pa.types.is_dictionary(field.type) else field.type)
                for field in table.schema
            ]
            yield table.cast(pa.schema(fields))

    def read_all(self) -> pa.Table:
        """Return the whole table."""
        return pa.concat_tables(self.iter_batches())


def find_published_table(store: Store, name: str, day: date | None) -> PublishedTable:
    """Return the table `name` for `day`, or for its latest day. Raises MissingDataError if there is none."""
    if name not in STAGE_BY_TABLE:
        raise MissingDataError(f"{name!r} is not a table; use one of {', '.join(STAGE_BY_TABLE)}.")
    manifest = get_published_manifest(store, STAGE_BY_TABLE[name], day)
    if name not in manifest.tables:
        raise MissingDataError(f"The run for {manifest.day} had no input for the table {name}.")
    return PublishedTable(store, manifest, name)
