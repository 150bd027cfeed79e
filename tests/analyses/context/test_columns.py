import uuid
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pytest

from bidwright.analyses.context.columns import IDENTIFYING, find_withholding_reason, infer_role, is_outcome
from bidwright.analyses.context.parameters import ContextSettings
from bidwright.analyses.context.sampling import derive_time_columns
from bidwright.analyses.context.text import compute_mean_vectors, normalize_text

PERSONAL_NAMES = (
    "device_id device_ip deviceid user_id userid ip ip_address cookie cookie_id email hashed_email idfa gaid"
)
PERSONAL_NAMES += " user user_agent session_id phone_number first_name latitude gclid"
CONTEXT_NAMES = "device_model device_type device_type_id device site_id app_id zip_code_id client_id browser_id ad_id"
CONTEXT_NAMES += " shipping description email_campaign platform c14"


@pytest.mark.parametrize("name", PERSONAL_NAMES.split() + CONTEXT_NAMES.split())
def test_find_withholding_reason_detects_identifying_names(name):
    reason = find_withholding_reason(name, pa.array(["a", "b"]), ContextSettings())
    assert reason == (IDENTIFYING if name in PERSONAL_NAMES.split() else None)


def test_find_withholding_reason_detects_identifying_values():
    uuids = pa.array([str(uuid.UUID(int=number)) for number in range(600)])
    is_withheld = [
        bool(find_withholding_reason(name, values, ContextSettings()))
        for name, values in (
            ("x", pa.array(["2001:db8::1"])),
            ("x", uuids),
            ("client_id", pa.array(map(str, range(600)))),
            ("placement", uuids),
            ("app_version", pa.array(["1.2.3.4"])),
            ("x", pa.array(["12:30:00"])),
        )
    ]
    assert is_withheld == [True, True, True, False, False, False]


@pytest.mark.parametrize(
    ("name", "values", "clicks", "expected"),
    [
        ("conversions", ["0", "1"], [50, 5], True),
        ("cost_type", ["cpm", "cpc"], [50, 5], False),
        ("seconds", [None, "12"], [30, 100], True),
        ("status", ["passed", "opened"], [0, 100], True),
        ("position", ["0", "1"], [50, 60], False),
    ],
)
def test_is_outcome_detects_label_leakage(name, values, clicks, expected):
    row_counts = [900, 100]
    counts = {"value": values, "rows": row_counts, "impressions": row_counts}
    counts |= {"clicks": clicks, "clicked_rows": clicks}
    assert is_outcome(name, pa.table(counts)) == expected


@pytest.mark.parametrize(
    ("pattern", "role"),
    [
        ("{}", "categorical"),
        ("1e{}f", "categorical"),
        ("0.{}", "number"),
        ("red shoes {}", "text"),
        ("https://a.b/{}", "url"),
    ],
)
def test_infer_role_classifies_values(pattern, role):
    assert infer_role(pa.array([pattern.format(number) for number in range(30)])) == role


def test_text_pipeline_normalizes_and_averages_words():
    assert normalize_text("The 10 BEST mice, and their houses!") == "good mouse house"
    assert normalize_text("https://www.shop.com/red%20cars.html") == "shop red car"
    assert normalize_text("हिन्दी café") == "हिन्दी café"
    word_vectors = {"red": np.array([2.0, 0.0]), "car": np.array([0.0, 4.0])}
    assert compute_mean_vectors(["red car", "red zzz", "zzz", ""], word_vectors, 2).tolist() == [
        [1, 2],
        [1, 0],
        [0, 0],
        [0, 0],
    ]


def test_derive_time_columns_uses_local_time():
    timestamps = [datetime(2026, 3, 2, hour, 29, tzinfo=UTC) for hour in (0, 1, 7, 12, 18)]
    table, days = pa.table({"timestamp": timestamps}), pa.array([date(2026, 3, 2)] * 5)
    columns = {name: column.to_pylist() for name, column in derive_time_columns(table, days, "Asia/Kolkata").items()}
    assert columns == {
        "@weekday": ["monday"] * 5,
        "@hour": ["5", "6", "12", "17", "23"],
        "@minute": ["59"] * 5,
        "@part_of_day": ["night", "morning", "noon", "evening", "night"],
    }
