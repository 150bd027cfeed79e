"""Writes a small synthetic project and its recorded outputs, which later versions must reproduce.

    python -m tests.support.store_archives EMPTY_DIRECTORY tests/integration/stores/format-N.tar.xz

Run it once for each new format, and as format-N-VERSION.tar.xz for a version that uses the same format in a
new way. Never overwrite an archive.
"""

import json
import sys
import tarfile
from datetime import date, timedelta
from pathlib import Path

import pytest
import xxhash
from pydantic_core import to_json

from bidwright import BidwrightError
from bidwright.analyses.context.synthetic import ImpressionSimulator
from bidwright.analyses.simulator.market import Market
from bidwright.tasks.pipeline.tables import STAGE_BY_TABLE
from tests.support.clock import set_today
from tests.support.creatives import make_small_ads, write_rows, write_tiny_encoder
from tests.support.impressions import SUPERVISED_SETTINGS, simulate_impressions, write_parquet
from tests.support.projects import AUCTION_TOML, create_project, write_logs

DAY = date(2090, 3, 7)  # the day of every archive, so whatever runs on one sets the clock
SETTINGS = f'{AUCTION_TOML}[creatives]\nencoder = "encoder.onnx"\n{SUPERVISED_SETTINGS}window_days = 7\n'


def compute_digest(table, columns):
    return xxhash.xxh3_128_hexdigest(to_json(table.select(columns).to_pylist(), inf_nan_mode="null"))


def write_archive(directory, archive):
    write_tiny_encoder(directory / "encoder.onnx")
    project, inputs = create_project(directory, SETTINGS), directory / "inputs"
    market = Market(campaign_count=4, ads_per_campaign=3, auction_count=250, depth=5)
    project.ingest("auctions", *write_logs(inputs, DAY - timedelta(1), 2, market))
    (inputs / "goals.csv").write_text("campaign_id,goal,daily_budget\ncampaign-00001,per_ad,1.5\n")
    project.ingest("goals", inputs / "goals.csv")
    rows = "".join(
        f"{age},{sex},{40 + age},{age % 7 + len(sex)}\n" for age in range(20, 60, 5) for sex in ("f", "male")
    )
    (inputs / "results.csv").write_text("age,gender,spend,results\n" + rows)
    project.ingest("results", inputs / "results.csv", day=DAY)
    project.ingest("creatives", write_rows(inputs / "ads.csv", make_small_ads(inputs, range(8))))
    log = simulate_impressions(ImpressionSimulator(4000, site_count=12, ad_count=5, has_titles=False), day_count=1)
    log = log.drop_columns([name for name in ("day", "timestamp") if name in log.column_names])
    project.ingest("impressions", write_parquet(inputs, log), day=DAY)
    write_parquet(directory, log[:20], "rows.parquet")
    project.run(DAY - timedelta(1), ["handover"])
    project.run(DAY)

    tables = {}
    for name in STAGE_BY_TABLE:
        try:
            table = project.table(name, DAY)
        except BidwrightError:
            continue
        tables[name] = {"columns": table.column_names, "digest": compute_digest(table, table.column_names)}
    (directory / "image.png").write_bytes(next(inputs.rglob("*.png")).read_bytes())
    answers = {
        "tables": tables,
        "replayed_cost": project.replay(DAY).ads["cost"].to_pylist(),
        "pctr": project.score_context(directory / "rows.parquet")["pctr"].to_pylist(),
        "predicted_cr": project.score_creatives(directory / "image.png")["predicted_cr"].to_pylist(),
    }
    (directory / "answers.json").write_text(json.dumps(answers))
    with tarfile.open(archive, "x:xz") as tar_file:
        for path in sorted(set(directory.iterdir()) - {inputs}):
            tar_file.add(path, path.name)


if __name__ == "__main__":
    set_today(pytest.MonkeyPatch(), DAY)
    write_archive(Path(sys.argv[1]), Path(sys.argv[2]))
