import pyarrow as pa

from bidwright.cli.output import write_table


def test_csv_output_escapes_formulas_in_every_string_type(capfd):
    cell = pa.array(["=1+1"])
    write_table(pa.table({"a": cell, "b": cell.cast(pa.large_string()), "c": cell.dictionary_encode()}), "csv")
    assert capfd.readouterr().out.splitlines() == ["a,b,c", ",".join(['"\'=1+1"'] * 3)]


def test_text_output_aligns_decimal_points(capfd):
    write_table(pa.table({"beta": [0.9, 1.0, -1250.0, 0.0, 0.00012, None]}), "table")
    assert capfd.readouterr().out.splitlines()[1:] == [
        "     0.9",
        "     1.000",
        "-1,250.00",
        "     0",
        "     0.00012",
        "",
    ]
