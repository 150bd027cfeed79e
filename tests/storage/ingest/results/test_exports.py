"""Ingest of unedited exports, checked through the `cost_per_result` table."""

from collections import Counter
from datetime import date

import pytest

from bidwright.storage.errors import BidwrightError
from bidwright.storage.ingest.results.period import parse_title_period
from tests.support.projects import create_project
from tests.support.readers import build_workbook

FUTURE_DAY = "2027-01-01"


@pytest.fixture
def account(tmp_path):
    return AdAccount(tmp_path)


class AdAccount:
    """A project that ingests exports from strings or bytes, under changeable `settings`."""

    def __init__(self, directory):
        self.directory, self.settings, self.file_count = directory, "", 0

    @property
    def project(self):
        return create_project(self.directory, self.settings)

    def ingest_export(self, data, **options):
        self.file_count += 1
        path = self.directory / f"export-{self.file_count}"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return self.project.ingest("results", path, **options)

    def compute_rows(self, day=FUTURE_DAY):
        self.project.run(day, ["results"])
        return self.project.table("cost_per_result", day).to_pylist()

    def compute_totals(self, key="result_type", metric="spend", day=FUTURE_DAY):
        totals = Counter()
        for row in self.compute_rows(day):
            totals[row[key]] += row[metric]
        return {name: round(total, 2) for name, total in totals.items()}


GOOGLE_EXPORT = """Informe de campaña
1 de marzo de 2026 - 31 de marzo de 2026
Estado de la campaña,Campaña,Presupuesto,Código de moneda,Impr.,Coste,Conversiones,Coste/conv.
Habilitada,A,"20,00",EUR,"12.500","1.200,50","10,50","114,33"
Detenida,B, --,EUR,900,"99,50", --, --
Total: Campañas, --, --,EUR,"13.400","1.300,00","10,50","123,81"
Total: Cuenta,,,EUR,"19.400","1.900,00","12,50","152,00"
"""
META_HEADER = "Campaign name,Age,Amount spent (USD),Results\n"
LAYOUTS = {
    "google in spanish": GOOGLE_EXPORT,
    "old adwords": '"Campaign report (Mar 1, 2016-Mar 31, 2016)"\nCampaign,Cost,Converted clicks\n'
    'A,"1,200.50",10.5\nB,99.50,0\nTotal - Search,"1,300.00",10.5\nTotal,"1,300.00",10.5\n',
    "label in day column": "Day,Campaign,Cost,Conversions\n2026-03-01,A,1200.5,10.5\n2026-03-02,B,99.5,0\n"
    "Total: Account,,1900,12\nTotal: Video,,50,1\n",
    "meta in spanish": "Nombre de la campaña;Importe gastado (MXN);Resultados;Inicio del informe;Fin del informe\n"
    ";1300,01;;01/03/2026;31/03/2026\nA;1200,5;10,5;01/03/2026;31/03/2026\nB;99,5;-;01/03/2026;31/03/2026\n",
    "unlabelled subtotals": META_HEADER
    + "A,,1200.5,10.5\nA,18-24,200,0\nA,25-34,1000.5,10.5\nB,,99.5,\nB,18-24,99.5,\n",
    "subtotals without keys": META_HEADER
    + "A,18-24,200,\nA,25-34,1000.5,10.5\n,,1200.5,10.5\nB,18-24,99.5,\n,,99.5,\n,,1300,10.5\n",
    "labelled subtotals": META_HEADER + "A,18-24,200,\nA,25-34,1000.5,10.5\nA Total,,1200.5,10.5\nB,18-24,99.5,\n"
    "Subtotal,,99.5,\nGrand Total,,1300,10.5\n",
    "nested subtotals": "Campaign,Ad group,Age,Cost,Conversions\nA,g,20,200,0\nA,g,30,1000.5,10.5\n"
    "A,g Total,,1200.5,10.5\nA Total,,,1200.5,10.5\nB,h,20,99.5,0\nB,Total h,,99.5,0\nTotal B,,,99.5,0\n",
    "subtotals over months": "Campaign name,Month,Amount spent (USD),Results\nA,All,1200.5,10.5\n"
    "A,2026-01-01 - 2026-01-31,200,0\nA,2026-02-01 - 2026-02-28,1000.5,10.5\nB,All,99.5,\n"
    "B,2026-01-01 - 2026-01-31,99.5,\n",
    "subtotals over weeks": "Campaign,Week,Cost,Conversions\nA,,1200.5,10.5\nA,2026-03-02,200,0\n"
    "A,2026-03-09,1000.5,10.5\nB,,99.5,0\nB,2026-03-02,99.5,0\n",
    "long total label": "Campanha,Quantia gasta (BRL),Resultados\nA,1200.5,10.5\nB,99.5,\nTotal da conta,1300,10.5\n",
    "google's overview": 'Data,Campanha,Custo,Conversões\n"seg., 2 de fev. de 2026",A,"₱1.200,50","10,50"\n'
    '"mar, 3 feb 2026",B,"₱99,50",0\n',
    "an unknown age is no subtotal": META_HEADER + "A,,200.5,0.5\nA,All,400,5\nA,25-34,600,5\nB,18-24,99.5,\n",
    "merged workbook": build_workbook(
        [
            ["Campaign name", "Age", "Amount spent (USD)", "Results"],
            ["A", "All", 1200.5, 10.5],
            [None, "18-24", 200, None],
            [None, "25-34", 1000.5, 10.5],
            ["B", "18-24", 99.5, "-"],
        ],
        merge="A2:A4",
    ),
}
LAYOUTS["google for excel"] = (
    "Campaign report\nAll time\nCampaign\tCost\tConversions\nA\t1,200.50\t10.50\nB\t99.50\t --\n"
    "Total: Account\t1,300.00\t10.50\n"
).encode("utf-16")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ingest_reads_same_totals_from_every_layout(account, layout):
    account.ingest_export(LAYOUTS[layout])
    assert account.compute_totals("campaign") == {"A": 1200.5, "B": 99.5}
    assert account.compute_totals("campaign", "results") == {"A": 10.5, "B": 0}


def test_ingest_notes_report_totals_and_skipped_rows(account):
    (outcome,) = account.ingest_export(GOOGLE_EXPORT)
    notes = " ".join(outcome.notes)
    for expected in ("2026-03-01 to 2026-03-31", "1,300.00 EUR", "10.5 conversions", "rows 6, 7", "1,900.00"):
        assert expected in notes


def test_ingest_skips_google_total_rows_without_empty_cells(account):
    account.ingest_export(
        "Status,Campaign type,Cost,Conversions\nOn,Video,5,1\nOn,Search,6,1\nTotal: Video,Video,5,1\n"
    )
    assert account.compute_totals("campaign_type") == {"Video": 5, "Search": 6}


def test_ingest_merges_unicode_equivalent_names(account):
    account.ingest_export(META_HEADER + "Caf\xe9 A,20,1,1\nCafe\u0301\xa0A,20,2,1\n")
    assert account.compute_totals("campaign") == {"Caf\xe9 A": 3}


def test_ingest_keeps_campaign_named_total(account):
    account.ingest_export(META_HEADER + "Total: Summer,18-24,10,1\nB,18-24,10,1\nTotal,18-24,20,2\n")
    assert account.compute_totals("campaign") == {"Total: Summer": 10, "B": 10, "Total": 20}


@pytest.mark.parametrize("name", ["Liquidación total", "Total Gym"])
def test_ingest_keeps_largest_campaign_with_total_in_name(account, name):
    account.ingest_export(f"Campaign name,Amount spent (USD),Results\n{name},500,9\nB,10,1\nC,20,2\n")
    assert account.compute_totals("campaign") == {name: 500, "B": 10, "C": 20}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Campaign,Spend,Leads,Purchases\nA,1,1,1\n", "'Leads' and 'Purchases' could each be the results"),
        ("Campaign,Spend,Reach\nA,1,1\n", r"missing column 'results'.*\[columns.results\]"),
        ("Gender,Age,Spend,Results,x\nF,20,5,1,1\n20,5,1,1,\n", "row 3, column 'Gender'.*shifted"),
        ("Day,Ad,Spend,Results\n2026-03-01,a,5,1\n,b,1,1\n", "row 3, column 'Day'.*--day"),
        (META_HEADER + "A,20,-5,1\n", "row 2.*negative"),
        (META_HEADER, "no rows"),
    ],
)
def test_ingest_error_names_cause(account, text, message):
    with pytest.raises(BidwrightError, match=message):
        account.ingest_export(text)


def test_ingest_applies_column_mapping(account):
    account.settings = '[columns.results]\nspend = "Paid"\nresults = "Sign-ups"\ncurrency = "=chf"\n'
    account.ingest_export("Theme,Status,Paid,Sign-ups,Leads,Rate\nx,on,5,1,9,1.5%\nx,off,6,1,9,2%\ny,on,7,0,9,3%\n")
    assert [(row["theme"], row["result_type"], row["currency"], row["spend"]) for row in account.compute_rows()] == [
        ("x", "sign ups", "CHF", 11),
        ("y", "sign ups", "CHF", 7),
    ]


def test_results_are_separated_by_type_and_currency(account):
    account.ingest_export(
        "Campaign name,Age,Result type,Results,Amount spent,Currency\n"
        "A,20,Leads,2,10,USD\nA,30,,,5,USD\nB,20,Link clicks,90,20,USD\nC,20,,,7,USD\nD,20,Leads,1,900,JPY\n"
    )
    assert {(row["result_type"], row["currency"], row["campaign"]) for row in account.compute_rows()} == {
        ("Leads", "USD", "A"),
        ("Link clicks", "USD", "B"),
        ("unknown", "USD", "C"),
        ("Leads", "JPY", "D"),
    }
    assert account.compute_totals("currency") == {"USD": 42, "JPY": 900}


@pytest.mark.parametrize("convert_case", [str.lower, str.upper, str.title])
def test_header_case_does_not_affect_currency_or_alias_priority(account, convert_case):
    header = "Campaign name,Amount spent (EUR),Results,Impressions,Clicks (all),Link clicks\n"
    account.ingest_export(convert_case(header) + "A,20,2,900,50,30\n", day=FUTURE_DAY)
    store = account.project.store
    (object_ref,) = store.get_head("input-results", date.fromisoformat(FUTURE_DAY)).objects
    assert store.read_parquet(object_ref).select(["spend", "clicks"]).to_pylist() == [{"spend": 20, "clicks": 30}]
    assert account.compute_totals("currency") == {"EUR": 20}


def test_results_without_spend_are_excluded_from_cost(account):
    account.ingest_export(META_HEADER + "A,20,10,2\nA,20,0,3\nB,20,,1\n")
    first, second = account.compute_rows()
    assert (first["results"], first["results_without_spend"], first["raw_cost_per_result"]) == (5, 3, 5)
    assert (second["results_without_spend"], second["cost_per_result"]) == (1, None)


def make_period_export(first_day, last_day, *rows, column="Campaign name"):
    lines = (f"2026-03-{first_day:02},2026-03-{last_day:02},{row}\n" for row in rows)
    return f"Reporting starts,Reporting ends,{column},Amount spent (USD),Results\n" + "".join(lines)


def make_daily_export(days, spend):
    return "Day,Campaign name,Amount spent (USD),Results\n" + "".join(f"2026-03-{day:02},A,{spend},1\n" for day in days)


@pytest.mark.parametrize(
    ("first", "second", "spend"),
    [
        (make_period_export(1, 7, "A,10,1", "B,5,1"), make_period_export(1, 7, "A,12,2"), 12),
        (make_period_export(1, 7, "A,10,1"), make_period_export(8, 14, "A,12,2"), 22),
        (make_period_export(1, 7, "A,10,1"), make_period_export(1, 7, "B,12,2"), 22),
        (make_period_export(1, 7, "A,10,1"), make_period_export(1, 7, "A renamed,10,1"), 10),
        (
            make_period_export(1, 7, "A,10,1"),
            make_period_export(1, 7, "male,4,1", "female,6.1,0", column="Gender"),
            10.1,
        ),
        (make_period_export(1, 7, "A,10,1"), make_period_export(5, 11, "A,12,2"), 12),
        (make_period_export(1, 7, "A,70,1"), make_daily_export([3], 9), 70),
        (make_daily_export(range(1, 8), 10), make_daily_export(range(6, 10), 1), 54),
        (make_daily_export(range(1, 8), 10), make_period_export(1, 3, "A,33,3"), 73),
        (make_daily_export([1], 10), "Day,Campaign,Cost,Conversions\n2026-03-01,A,5,1\n", 15),
        (META_HEADER + "A,20,10,1\n", META_HEADER + "A,20,11,1\n", 11),
    ],
)
def test_overlapping_exports_are_not_double_counted(account, first, second, spend):
    account.ingest_export(first)
    account.ingest_export(second)
    assert sum(account.compute_totals().values()) == spend


def test_duplicate_ingest_has_no_effect_without_replace(account):
    old_export = make_period_export(1, 7, "A,10,1")
    account.ingest_export(old_export)
    account.ingest_export(make_period_export(1, 7, "A,12,1"))
    account.ingest_export(make_period_export(1, 7, "B,5,1"))
    assert account.ingest_export(old_export)[0].state == "unchanged"
    assert account.compute_totals("campaign") == {"A": 12, "B": 5}
    account.ingest_export(old_export, replace=True)
    assert account.compute_totals("campaign") == {"A": 10}


def test_by_setting_selects_export_with_requested_columns(account):
    account.ingest_export(make_period_export(1, 7, "male,4,1", "female,6,0", column="Sexo"))
    account.ingest_export(make_period_export(1, 7, "A,10,1"))
    for name in ("gender", "sexo"):
        account.settings = f'[results]\nby = ["{name.title()}"]\n'
        assert account.compute_totals(name) == {"male": 4, "female": 6}
    account.settings = '[results]\nby = ["colour"]\n'
    with pytest.raises(BidwrightError, match=r"'colour'.*gender, campaign"):
        account.compute_rows()


def test_run_excludes_rows_that_end_after_its_day(account):
    account.ingest_export(make_daily_export(range(1, 8), 10))
    account.ingest_export(make_period_export(1, 20, "A,500,9"))
    account.ingest_export(META_HEADER + "A,20,7,1\n", day="2026-03-25")
    spend = [sum(account.compute_totals(day=f"2026-03-{day:02}").values()) for day in (3, 19, 20, 25)]
    assert spend == [30, 70, 500, 507]


def test_changed_source_file_replaces_its_previous_rows(account):
    account.settings = '[sources]\nresults = "export.csv"\n'
    for text, spend in ((make_daily_export(range(1, 8), 10), 70), (make_daily_export([1, 2, 3, 4], 3), 12)):
        (account.directory / "export.csv").write_text(text)
        assert account.compute_totals("campaign") == {"A": spend}


@pytest.mark.parametrize(
    "title",
    [
        "March 2, 2026 - September 30, 2026",
        "2 March 2026 - 30 September 2026",
        "2 de março de 2026 - 30 de setembro de 2026",
        "2 mar 2026 - 30 sept 2026",
        "2. März 2026 - 30. September 2026",
        "Report Period: Mar 2, 2026 - Sep 30, 2026",
        "2026-03-02 to 2026-09-30",
    ],
)
def test_parse_title_period_reads_each_date_format(title):
    assert parse_title_period(title) == (date(2026, 3, 2), date(2026, 9, 30))


@pytest.mark.parametrize("other_header", ["Results", "Reach"])
def test_meta_result_type_is_ignored_for_other_results_column(account, other_header):
    account.settings = '[columns.results]\nresults = "Purchases"\n'
    account.ingest_export(
        f"Campaign name,{other_header},Result type,Purchases,Amount spent (USD)\n"
        "A,900,Link clicks,2,10\nB,3,Purchases,3,20\n"
    )
    assert account.compute_totals(metric="results") == {"purchases": 5}


def test_export_by_campaign_id_supersedes_export_by_name(account):
    account.ingest_export(make_period_export(1, 7, "A,10,1"))
    account.ingest_export(make_period_export(1, 7, "120208,10.5,2", column="Campaign ID"))
    assert account.compute_totals("campaign") == {"120208": 10.5}


def test_ingest_reads_currency_in_fullwidth_parentheses(account):
    account.ingest_export("Campaign name,Amount spent\uff08JPY\uff09,Results\nA,900,1\n")
    assert account.compute_totals("currency") == {"JPY": 900}


@pytest.mark.parametrize(
    "export",
    [
        "Campaign ID,Spend,Results\n7,1,1\n1.2E+17,5,1\n1.2E+17,6,1\n",
        "Campaign ID;Spend;Results\n7;1;1\n1,20208E+17;5,5;1\n",
        "Ad set ID,Spend,Results\n7,1,1\n1.2E+17,5,1\n",
        build_workbook([["Campaign ID", "Spend", "Results"], [7, 1, 1], [120208123456789012, 5, 1]]),
    ],
)
def test_ingest_rejects_rounded_ids_in_breakdown(account, export):
    with pytest.raises(BidwrightError, match=r"row 3, column '[\w ]+ ID'.*rounded"):
        account.ingest_export(export)


def test_ingest_drops_rounded_id_column_beside_names(account):
    (outcome,) = account.ingest_export("Ad name,Ad ID,Spend,Results\nA,1.2E+17,5,1\nB,1.2E+17,6,1\n")
    assert "'Ad ID' is ignored" in outcome.notes[-1]
    assert account.compute_totals("ad") == {"A": 5, "B": 6}
    account.settings = '[results]\nby = ["ad_id"]\n'
    with pytest.raises(BidwrightError, match="no effective export has such a breakdown"):
        account.compute_rows()


@pytest.mark.parametrize(
    ("headers", "date_format"),
    [("Start Date,End Date", "2026-03-{}"), ("Fecha de inicio,Fecha de finalización", "{}.03.2026")],
)
def test_legacy_export_is_dated_by_start_and_end_columns(account, headers, date_format):
    for first, last, spend in ((13, 19, 10), (20, 26, 12)):
        dates = f"{date_format.format(first)},{date_format.format(last)}"
        account.ingest_export(
            f"{headers},Campaign,Amount Spent (USD),Results\n{dates},A,{spend},1\nTotal,,,{spend},1\n"
        )
    assert [account.compute_totals("campaign", day=f"2026-03-{day}") for day in (25, 26)] == [{"A": 10}, {"A": 22}]


@pytest.mark.parametrize(
    ("title", "end", "expected_note"),
    [
        ("March 1, 2026 - March 7, 2026\n", "2037-12-30", "from 2026-03-01 to 2026-03-07"),
        ("Campaign report\nAll time\n", "2037-12-30", "without a date"),
        ("", "Ongoing", "without a date"),
        ("", "", "without a date"),
        ("", "2026-12-31", "without a date"),
    ],
)
def test_campaign_schedule_is_not_used_as_period(account, title, end, expected_note):
    rows = f"A,2025-01-01,2025-02-01,5,1\nB,2025-01-01,{end},6,1\n"
    (outcome,) = account.ingest_export(f"{title}Campaign,Start date,End date,Cost,Conversions\n{rows}")
    assert expected_note in outcome.notes[0]


LEGACY_HEADER = "Start Date,End Date,Campaign,Amount Spent (USD),Results\n"


@pytest.mark.parametrize(
    ("periods", "spend"),
    [
        (["2026-01-05,2026-03-20", "2026-02-10,2026-06-30"], 20),
        (["2026-01-05,2037-12-30"], 10),
        (["2026-03-13,2026-03-19", "2026-03-13,2026-03-19", "2026-03-20,2026-03-26"], 20),
        (["2026-03-13,2026-03-20", "2026-03-20,2026-03-27"], 10),
    ],
)
def test_run_waits_for_end_of_period_but_not_of_schedule(account, periods, spend):
    account.ingest_export(LEGACY_HEADER + "".join(f"{period},c{index},10,1\n" for index, period in enumerate(periods)))
    assert account.compute_totals(day="2026-03-25") == {"results": spend}


@pytest.mark.parametrize(
    ("header", "column", "spend"),
    [
        ("Campaign ID", "campaign", {"123": 22}),
        ("Identificador de la campaña", "campaign", {"123": 22}),
        ("Ad set ID", "ad_set_id", {"123": 22}),
        ("Campaign name", "campaign", {"123": 10, "123.0": 12}),
    ],
)
def test_ingest_normalizes_ids_saved_as_floats(account, header, column, spend):
    account.ingest_export(f"{header},Cost,Conversions\n123,10,1\n", day="2026-03-02")
    account.ingest_export(f"{header},Cost,Conversions\n123.0,12,1\n", day="2026-03-03")
    assert account.compute_totals(column) == spend


def test_day_option_overrides_legacy_period_columns(account):
    for day, spend in (("2026-03-02", 10), ("2026-03-03", 12)):
        account.ingest_export(f"{LEGACY_HEADER}2026-03-01,2026-03-31,A,{spend},1\n", day=day)
    assert account.compute_totals("campaign", day="2026-03-03") == {"A": 22}


@pytest.mark.parametrize("days", [("2026-03-08", None), (None, "2026-03-08")])
def test_legacy_export_counts_once_with_and_without_day_option(account, days):
    for day in days:
        account.ingest_export(f"{LEGACY_HEADER}2026-03-01,2026-03-07,A,10,1\n", day=day)
    account.ingest_export(f"{LEGACY_HEADER}2026-03-09,2026-03-15,A,12,1\n")
    assert account.compute_totals("campaign") == {"A": 22}


def test_export_metadata_keeps_stored_keys(account):
    account.ingest_export(META_HEADER + "A,20,10,1\n", day=FUTURE_DAY)
    stored = account.project.store.get_head("input-results", date.fromisoformat(FUTURE_DAY)).metadata
    assert stored.keys() == {"rows", "notes", "exports", "source_files"}
    assert stored["exports"][0].keys() == {
        *("file", "part", "arrival", "replaces", "network", "columns", "breakdowns", "headers"),
        *("start", "end", "known_from"),
    }
