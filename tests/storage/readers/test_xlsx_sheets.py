"""Formulas and error cells, in each spelling that the xlsx format allows."""

import io
import re
import zipfile

import pytest

from bidwright.storage.schemas import GOALS, RESULTS
from tests.support.readers import build_workbook, get_error_message, read_columns

SPELLINGS = {
    "plain": lambda xml: xml,
    "prefixed": lambda xml: re.sub(r"<(/?)(?=\w)", r"<\1x:", xml).replace("xmlns=", "xmlns:x="),
    "type first": lambda xml: re.sub(r'(r="\w+") (t="\w+")', r"\2 \1", xml),
    "no positions": lambda xml: re.sub(r' r="\w+"', "", xml),
    "indented": lambda xml: re.sub(r"(<c |<f|<v|</c>)", r"\n  \1", xml).replace('"', "'"),
}
DEFERRED = 'fullCalcOnLoad="1"'


def build_goals(cell, spelling, calculation_options=""):
    """Return a workbook whose one `daily_budget` cell has the XML `cell`, which follows its `r` attribute."""
    output, data = io.BytesIO(), build_workbook([["campaign_id", "daily_budget"], ["c", 1]])
    with zipfile.ZipFile(io.BytesIO(data)) as archive, zipfile.ZipFile(output, "w") as output_archive:
        for name in archive.namelist():
            xml = re.sub(r"<calcPr[^>]*>", f"<calcPr {calculation_options}/>", archive.read(name).decode())
            if "worksheets/" in name:
                xml = SPELLINGS[spelling](re.sub(r'(?<=<c r="B2").*?(?=</c>)', cell, xml))
            output_archive.writestr(name, xml)
    return output.getvalue()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_cell_without_computed_value_is_rejected(spelling):
    for cell, options, expected_text in [
        ("><f>3000/30</f><v>0</v>", DEFERRED, "#UNCALCULATED!"),
        ("><f>3000/30</f><v>0</v>", 'calcMode="manual" calcOnSave="0"', "#UNCALCULATED!"),
        (' t="str"><f>3000/30</f><v></v>', DEFERRED, "#UNCALCULATED!"),
        (' t="str"><f>3000/30</f>', "", "#UNCALCULATED!"),
        (' t="n"><f>3000/30</f><v/>', "", "#UNCALCULATED!"),
        ('><f t="shared" si="0"/>', "", "#UNCALCULATED!"),
        (' t="e"><f>1/0</f><v>#DIV/0!</v>', "", "#DIV/0!"),
    ]:
        message = get_error_message(build_goals(cell, spelling, options), GOALS, "in.xlsx")
        assert f"row 2, column 'daily_budget': the cell contains {expected_text}" in message


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_computed_value_is_read(spelling):
    for cell, options, expected in [
        ("><f>3000/30</f><v>100</v>", DEFERRED, [100]),
        ("><f>1-1</f><v>0</v>", "", [0]),
        ("><v>0</v>", DEFERRED, [0]),
        (' t="str"><f>T(1)</f><v></v>', "", None),
    ]:
        assert read_columns(build_goals(cell, spelling, options), GOALS, "in.xlsx").get("daily_budget") == expected


def test_uncalculated_breakdown_is_rejected():
    data = build_workbook([["spend", "results", "campaign"], [1, 2, "=A1"]])
    assert "column 'campaign': the cell contains #UNCALCULATED!" in get_error_message(data, RESULTS, "in.xlsx")
