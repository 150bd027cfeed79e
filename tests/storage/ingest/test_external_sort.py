import numpy as np
import pyarrow as pa
import pytest

from bidwright.storage.errors import UnavailableError
from bidwright.storage.ingest.external_sort import Spill

ROW_COUNT = 1000
INDICES = np.arange(ROW_COUNT)
COLUMNS = {
    "cents": INDICES / 100,
    "cents until the last": np.append(INDICES[1:] / 100, 0.125),
    "one ulp off cents": np.append(INDICES[1:] / 100, np.nextafter(0.07, 1)),
    "too many cents": np.append(INDICES[1:] / 100, 2.0**32),
    "too large for cents": np.append(INDICES[1:] / 100, 1e308),
    "minus zero": np.append(INDICES[1:] / 100, -0.0),
    "nulls": pa.array(INDICES / 100, mask=INDICES == 900),
    "small numbers": INDICES.astype(np.int32),
    "negative numbers": INDICES - 1,
    "large numbers": INDICES + 2**32 - ROW_COUNT + 1,
    "repeats with nulls": pa.array(INDICES // 10, mask=INDICES // 10 == 7),
    "repeated text": [f"id{number // 10}" for number in INDICES],
    "flags": INDICES % 3 == 0,
    "row": INDICES[::-1] * 3 + 2,
}


@pytest.mark.parametrize("name", COLUMNS)
def test_spill_round_trip_is_exact(tmp_path, name):
    table = pa.table({"key": INDICES // 4, name: COLUMNS[name]})
    spill = Spill.from_table(table, tmp_path)
    assert spill.read_rows().schema == table.schema
    assert repr(spill.read_rows().to_pylist()) == repr(table.to_pylist())
    assert spill.read_rows("key", 100, 240) == table[400:960]


def test_spill_compresses_typical_rows(tmp_path):
    table = pa.table({"auction_id": INDICES // 10, "bid": INDICES / 100, "row": INDICES + 2})
    assert Spill.from_table(table, tmp_path).path.stat().st_size < table.nbytes / 4


def test_unwritable_temp_directory_is_named(tmp_path):
    with pytest.raises(UnavailableError, match="TMPDIR"):
        Spill.from_table(pa.table({"key": INDICES}), tmp_path / "gone")
