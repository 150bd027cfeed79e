"""Small projects to test on, through Python and through the command."""

import json
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bidwright import Project
from bidwright.analyses.simulator.market import Market

COMMAND = Path(sys.executable).with_name("bidwright")
PUBLIC_DATA = Path(__file__).parents[3] / "shared" / "data"
needs_public_data = pytest.mark.skipif(not PUBLIC_DATA.exists(), reason="the public data sets are not here")

AUCTION_TOML = "[auction]\nslots = [1.0, 0.7, 0.5]\nreserve = 0.02\n"
MONDAY = date(2026, 3, 2)


def create_project(directory, settings=AUCTION_TOML):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "bidwright.toml").write_text(settings)
    return Project(directory / "bidwright.toml")


def write_logs(directory, first=MONDAY, day_count=7, market=None):
    """One Parquet file a day from the simulator, named by its day."""
    market = market or Market(campaign_count=8, ads_per_campaign=4, auction_count=2000)
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{first + timedelta(offset)}.parquet" for offset in range(day_count)]
    for path in paths:
        pq.write_table(pa.table(market.log(date.fromisoformat(path.stem))), path)
    return paths


def run_command(directory, *arguments, check=True, env=None):
    result = subprocess.run([COMMAND, *map(str, arguments)], cwd=directory, capture_output=True, text=True, env=env)
    assert "Traceback" not in result.stderr, result.stderr
    assert not (check and result.returncode), result.stderr
    return result


def read_records(directory, *arguments):
    return json.loads(run_command(directory, *arguments, "--format", "json").stdout)
