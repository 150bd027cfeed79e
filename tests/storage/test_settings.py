import re

import pytest

from bidwright import BidwrightError
from bidwright.storage.settings import Settings, load_settings, render_template


def load_toml(tmp_path, text):
    (tmp_path / "bidwright.toml").write_text(text)
    return load_settings(tmp_path / "bidwright.toml")


def test_template_loads_as_defaults_and_is_valid_when_uncommented(tmp_path):
    assert load_toml(tmp_path, render_template()) == Settings(store=str(tmp_path / "bidwright-store"))
    uncommented = load_toml(tmp_path, re.sub(r"(?m)^# (?=\w+ = )", "", render_template()))
    assert uncommented.auction.slots == (1.0, 0.7, 0.5)
    assert uncommented.columns == {"auctions": {"pctr": "predicted_ctr"}}
    assert "None" not in render_template()


def test_environment_variables_override_single_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("BIDWRIGHT_BIDS__BETA", "0.8")
    monkeypatch.setenv("BIDWRIGHT_AUCTION__SLOTS", "[1, 0.5]")
    settings = load_toml(tmp_path, "[auction]\nreserve = 0.1\n[bids]\nbeta = 1.2\nwindow_days = 3")
    assert (settings.bids.beta, settings.bids.window_days) == (0.8, 3)
    assert (settings.auction.slots, settings.auction.reserve) == ((1, 0.5), 0.1)


@pytest.mark.parametrize("name", ["BIDWRIGHT_BIDS_BETA", "BIDWRIGHT_BIDS__BETTA", "BIDWRIGHT_TIMEZON"])
def test_load_settings_rejects_misspelled_variable(tmp_path, monkeypatch, name):
    monkeypatch.setenv(name, "0.8")
    with pytest.raises(BidwrightError, match=name):
        load_toml(tmp_path, "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stor = 'x'", "'stor' is not a setting"),
        ("[bids]\nbeat = 1", "bids.beat: there is no such setting.*beta"),
        ("[bids]\nbeta = -1", "bids.beta"),
        ("[bids]\nbeta = nan", "bids.beta"),
        ("[bids]\nalpha_min = 5", "alpha_min .* is above alpha_max"),
        ("[auction]\nslots = [0.5, 1.0]", "best slot first"),
        ("[schedule]\ncatch_up_days = 9999", "schedule.catch_up_days"),
        ("timezone = 'Mars/Olympus'", "not a time zone"),
        ("store = 'ftp://x/y'", "not supported"),
        ("[sources]\nauction = 'x'", "'auction' is not a kind"),
        ("[columns.auctions]\npredicted_ctr = 'pctr'", "'predicted_ctr' is not a column of auctions"),
        ("[bids", "not valid TOML"),
    ],
)
def test_load_settings_names_invalid_setting(tmp_path, text, message):
    with pytest.raises(BidwrightError, match=f"bidwright.toml.*{message}"):
        load_toml(tmp_path, text)


def test_load_settings_rejects_url_credentials_without_leaking_them(tmp_path):
    with pytest.raises(BidwrightError, match="credentials") as exc_info:
        load_toml(tmp_path, "store = 's3://key:hunter2@bucket/x'")
    assert "hunter2" not in str(exc_info.value)


def test_load_settings_suggests_list_for_scalar_value(tmp_path):
    with pytest.raises(BidwrightError, match="exclude_days: write a list in square brackets"):
        load_toml(tmp_path, "[bids]\nexclude_days = 2026-03-10\n")
