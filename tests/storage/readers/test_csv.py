import gzip

import pyarrow as pa
import pytest

from bidwright.storage.readers import csv, header
from bidwright.storage.schemas.goals import GOALS, WHAT_IF_BIDS
from tests.support.readers import DAY, build_csv, get_error_message, read_all_batches, read_columns

HEADER, ROW_1, ROW_2 = "auction_id,ad_id,bid,pctr", "1,007,1234.5,0.025", "2,NA,2,0.5"
CLEAN_CSV = f"{HEADER}\n{ROW_1}\n{ROW_2}\n"
EXPECTED_COLUMNS = {
    "auction_id": [1, 2],
    "ad_id": ["007", "NA"],
    "bid": [1234.5, 2],
    "pctr": [0.025, 0.5],
    "day": [DAY, DAY],
}
VARIANTS = {
    "clean": (CLEAN_CSV, [2, 3]),
    "no final newline": (CLEAN_CSV.strip(), [2, 3]),
    "crlf": (CLEAN_CSV.replace("\n", "\r\n"), [2, 3]),
    "bare cr": (CLEAN_CSV.replace("\n", "\r"), [2, 3]),
    "bom": (CLEAN_CSV.encode("utf-8-sig"), [2, 3]),
    "unicode text": (CLEAN_CSV.replace(",", "\t").encode("utf-16"), [2, 3]),
    "pipes": (CLEAN_CSV.replace(",", "|"), [2, 3]),
    "decimal commas": (CLEAN_CSV.replace(",", ";").replace(".", ","), [2, 3]),
    "quoted decimal commas": (f'{HEADER}\n1,007,"1.234,5","0,025"\n2,NA,2,"0,5"\n', [2, 3]),
    "sep line": ("sep=~\n" + CLEAN_CSV.replace(",", "~"), [3, 4]),
    "titles": ('"Bids, March"\nad_id,all\n\n' + CLEAN_CSV, [5, 6]),
    "empty lines": (f"{HEADER}\n\n{ROW_1}\n\n{ROW_2}\n\n", [3, 5]),
    "separator rows": (f"{HEADER}\n,,,\n{ROW_1}\n  \n{ROW_2}\n,,\n", [3, 5]),
    "trailing separators": (CLEAN_CSV.replace("\n", ",,\n"), [2, 3]),
    "trailing separators in rows": (f"{HEADER}\n{ROW_1},\n{ROW_2},\n", [2, 3]),
    "trailing separator in header": (f"{HEADER},\n{ROW_1}\n{ROW_2}\n", [2, 3]),
    "repeated header": (f"{HEADER}\n{ROW_1}\n\ufeff{HEADER}\n{ROW_2}\n", [2, 4]),
    "spaces": (CLEAN_CSV.replace(",", " , "), [2, 3]),
    "spaces before quotes": (CLEAN_CSV.replace("007", ' "007"'), [2, 3]),
    "header spelling": (f"Auction ID, AD-ID ,Bid,pCTR\n{ROW_1}\n{ROW_2}\n", [2, 3]),
    "formatted": (f'{HEADER}\n1,007,"$1,234.50",2.5%\n2,NA,$ 2,50 %\n', [2, 3]),
    "line break in a cell": (f'{HEADER},note\n{ROW_1},"x\ny"\n{ROW_2},z\n', [2, 4]),
    "line break in the header": (f'{HEADER},"a\nnote"\n{ROW_1},27" screen\n{ROW_2},z\n', [3, 4]),
}


@pytest.fixture
def tiny_batches(monkeypatch):
    monkeypatch.setattr(csv, "CHUNK_BYTES", 199)
    monkeypatch.setattr(csv, "BATCH_ROWS", 20)


@pytest.mark.parametrize(("data", "row_numbers"), VARIANTS.values(), ids=VARIANTS)
def test_csv_variants_read_same_as_clean_file(data, row_numbers):
    assert read_columns(data) == EXPECTED_COLUMNS | {"row": row_numbers}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_mark_selects_encoding(encoding):
    data = ("\ufeff" + CLEAN_CSV.replace("NA", "é")).encode(encoding)
    expected = EXPECTED_COLUMNS | {"ad_id": ["007", "é"], "row": [2, 3]}
    assert read_columns(data) == expected
    assert read_columns(gzip.compress(data), name="in.csv.gz") == expected


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_utf16_and_utf32_without_byte_order_mark_are_rejected(encoding):
    assert "byte-order mark. Save it as UTF-8" in get_error_message(CLEAN_CSV.encode(encoding))


@pytest.mark.parametrize(("suffix", "codec"), [("GZ", "gzip"), ("bz2", "bz2"), ("zst", "zstd"), ("lz4", "lz4")])
def test_compressed_csv_is_read_and_rejected_if_truncated(suffix, codec):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as stream:
        stream.write(CLEAN_CSV.encode())
    data = sink.getvalue().to_pybytes()
    assert read_columns(data, name=f"in.csv.{suffix}") == EXPECTED_COLUMNS | {"row": [2, 3]}
    assert "cut off" in get_error_message(data[:-3], name=f"in.csv.{suffix}")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "in.csv: the file is empty"),
        ("\ufeff\n \n", "in.csv: the file is empty"),
        (
            "auction_id;ad_id;bid;ctr\n",
            "missing column 'pctr'. The file's columns are 'auction_id', 'ad_id', 'bid', 'ctr'",
        ),
        ("a,b\n1,2\n", "[columns.auctions]"),
        (f"{HEADER},Bid\n", "'bid' and 'Bid' both match bid"),
        (f"{HEADER}\n{ROW_1}\n2,NA,2", "row 3: '2,NA,2' has 3 cells where 4 are expected. The file may be truncated"),
        (f"{HEADER}\n{ROW_1}\n2,NA,1,000,0.5\n", "row 3: '2,NA,1,000,0.5' has 5 cells"),
        (f"{HEADER},sale\n{ROW_1},\n2,NA,1,0,0.5,\n", "row 3: '2,NA,1,0,0.5,' has 6 cells"),
        (f'{HEADER},keyword\n{ROW_1},"red sh', 'row 2: a quote (") is not closed'),
        (f'{HEADER},note\n{ROW_1},"red\n{ROW_2},"blue\n', 'row 2: a quote (") is not closed'),
        (f"{ROW_1}\n{HEADER}\n{ROW_2}\n", "row 1: this row looks like data"),
        (f"{CLEAN_CSV}Total,,1236.5,0.525\n", "row 4, column 'ad_id': the cell is empty"),
        (f"{CLEAN_CSV}Total,-,1236.5,0.525\n", "row 4, column 'auction_id': 'Total' marks a total row"),
        (CLEAN_CSV.replace("NA", "é").encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_invalid_csv_is_rejected(data, message):
    assert message in get_error_message(data)


@pytest.mark.parametrize("data", [HEADER, f"{HEADER}\n", f"{HEADER}\n\n", f"{HEADER}\n,,,\n"])
def test_header_only_csv_yields_no_batches(data):
    assert read_all_batches(data) == []


def test_mapping_renames_shares_and_fills_columns():
    mapping = {"auction_id": "pv", "ad_id": "who", "campaign_id": "who", "pctr": "=1", "sale": "BID", "day": "dt"}
    assert read_columns("pv,who,bid,dt\n0.0,3.0,0.5,2026-03-02\n", mapping=mapping, day=None) == {
        "auction_id": ["0.0"],
        "ad_id": ["3.0"],
        "campaign_id": ["3.0"],
        "bid": [0.5],
        "sale": [0.5],
        "pctr": [1],
        "day": [DAY],
        "row": [2],
    }


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"pcvr": "cvr"}, "missing column 'cvr' (for pcvr)"),
        ({"pcrv": "bid"}, "maps 'pcrv', which is not one of"),
        ({"pctr": "=2"}, "'pctr in [columns.auctions]': '2' is too large"),
    ],
)
def test_invalid_mapping_is_rejected(mapping, message):
    assert message in get_error_message(CLEAN_CSV, mapping=mapping)


@pytest.mark.parametrize(
    ("source_name", "schema_name"),
    [("daily_budgt", "daily_budget"), ("Budget (USD)", "daily_budget"), ("gaol", "goal"), ("Date", "day")],
)
def test_goals_header_rejects_name_similar_to_absent_column(source_name, schema_name):
    assert f"{source_name!r} looks like {schema_name!r}" in get_error_message(
        f"campaign_id,{source_name}\nc,1\n", GOALS
    )


@pytest.mark.parametrize(
    ("source_name", "schema_name"),
    [
        ("Campaign Name", "campaign_id"),
        ("CVR", "pcvr"),
        ("price", "item_price"),
        ("keyword bid (USD)", "keyword_bid"),
        ("market price ($)", "market_price"),
    ],
)
def test_auctions_header_rejects_declared_similar_name_unless_mapped(source_name, schema_name):
    assert f'write {schema_name} = "{source_name}" under [columns.auctions]' in get_error_message(
        build_csv(**{source_name: [1]})
    )
    assert schema_name in read_columns(build_csv(**{source_name: [1]}), mapping={schema_name: source_name})
    assert schema_name in read_columns(build_csv(**{source_name: [1], schema_name: [1]}))
    assert schema_name not in read_columns(build_csv(**{source_name: [1]}), mapping={"paid": source_name})
    assert schema_name not in read_columns(build_csv(keyword_id=[1], campaign_type=[1]))


def test_explicit_mapping_keeps_defaults_despite_similar_names():
    columns = read_columns(build_csv(campaign=["c"], cvr=[0.5]), mapping={"campaign_id": "ad_id", "pcvr": "=1"})
    assert (columns["campaign_id"], columns["pcvr"]) == (["a"], [1])


def test_goals_header_ignores_dissimilar_columns():
    data = "campaign_id,campaign name,ad name,notes,owner,\nc,x,x,x,x,\n"
    assert read_columns(data, GOALS) == {"campaign_id": ["c"], "day": [DAY], "row": [2]}


def test_undated_schema_yields_no_day_column():
    assert read_columns("ad_id,take_rate,day\na,0.5,x\nb,,x\n", WHAT_IF_BIDS) == {
        "ad_id": ["a", "b"],
        "take_rate": [0.5, None],
        "row": [2, 3],
    }


def test_csv_reader_enforces_row_and_line_limits(monkeypatch, tiny_batches):
    monkeypatch.setattr(header, "MAX_IN_MEMORY_ROWS", 10)
    monkeypatch.setattr(csv, "MAX_LINE_BYTES", 500)
    assert "over 10 rows" in get_error_message("campaign_id\n" + "c\n" * 20, GOALS)
    assert "row 4: the line is over" in get_error_message(CLEAN_CSV + "x" * 2000)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_rows_keep_order_and_line_numbers_across_batches(tiny_batches, newline, encoding):
    text, row_numbers = f"{HEADER},keyword{newline}", []
    keywords = ["é\n\nb" if i % 31 == 30 else "é b" for i in range(300)]
    for i, keyword in enumerate(keywords):
        text += newline * (i % 47 == 46)
        row_numbers.append(len(text.splitlines()) + 1)
        text += f'{i},a{i % 7},{i}.5,0.1,"{keyword}"{newline}'
    assert len(read_all_batches(text.encode(encoding))) > 5
    columns = read_columns(text.encode(encoding))
    assert (columns["auction_id"], columns["keyword"], columns["row"]) == (list(range(300)), keywords, row_numbers)


def test_locale_format_inferred_from_late_cell_applies_to_every_batch(tiny_batches):
    ambiguous_bids = ["1.234"] * 200
    assert read_columns(build_csv(";", bid=[*ambiguous_bids, "0,5"]))["bid"] == [1234] * 200 + [0.5]
    assert read_columns(build_csv(";", bid=[*ambiguous_bids, "0.5"]))["bid"] == [1.234] * 200 + [0.5]
    assert "row 203, column 'bid': '0.5' does not match" in get_error_message(
        build_csv(";", bid=["0,5", *ambiguous_bids, "0.5"])
    )
    assert read_columns(build_csv(day=["02/03/2026"] * 200 + ["14/03/2026"]))["day"][0] == DAY
    assert read_columns(build_csv(day=["03/02/2026"] * 200 + ["03/14/2026"]))["day"][0] == DAY
