"""The demo's synthetic inputs and settings."""

import os
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from bidwright.analyses.simulator.effects import MarketEffects
from bidwright.analyses.simulator.market import AUCTION_SETTINGS, Market
from bidwright.storage.errors import BidwrightError
from bidwright.storage.settings import DEFAULT_SETTINGS_FILE, ENVIRONMENT_PREFIX
from bidwright.storage.store.manifests import Store
from bidwright.tasks.core.days import list_days_ending
from bidwright.tasks.core.outcomes import Run
from bidwright.tasks.core.stage import get_published_manifest
from bidwright.tasks.demo import auctions, creatives, results
from bidwright.tasks.demo import impressions as context
from bidwright.tasks.report import ReportMetadata

INPUT_WRITERS = (results.write_results, creatives.write_creatives, context.write_impressions)
DAY_COUNT = 9
EFFECTS = MarketEffects(mean_lag_days=2)
DEMO_MARKER = "# Written by `bidwright demo`. Every input here is synthetic.\n"
SETTINGS_TOML = f"""{DEMO_MARKER}store = "store"

[auction]
slots = {list(AUCTION_SETTINGS.slots)}
reserve = {AUCTION_SETTINGS.reserve}

[schedule]
catch_up_days = 0

[sources]
auctions = "inputs/auctions/{{day}}.parquet"
conversions = "inputs/conversions/{{day}}.parquet"
goals = "inputs/goals.csv"
"""
GOALS_CSV = """\
campaign_id,goal,beta,daily_budget
campaign-00001,per_ad,,
campaign-00002,gmv,0.9,
campaign-00003,off,,
"""


def isolate_environment() -> None:
    """Clear the variables that name a store, cluster or server, so that synthetic bids cannot reach a real one."""
    for name in [name for name in os.environ if name.upper().startswith(ENVIRONMENT_PREFIX)]:
        del os.environ[name]
    os.environ.update(PREFECT_API_URL="", PREFECT_API_KEY="")  # empty, they also override a Prefect profile


def create_demo_project(directory: Path) -> tuple[Path, date]:
    """Write the demo into `directory`. Returns its settings file and its last day of data, which is yesterday."""
    config = directory / DEFAULT_SETTINGS_FILE
    is_demo = config.exists() and config.read_text(encoding="utf-8").startswith(DEMO_MARKER)
    if not is_demo and directory.exists() and any(directory.iterdir()):
        raise BidwrightError(f"{directory} contains other files. Choose another with --folder.")
    (directory / "inputs").mkdir(parents=True, exist_ok=True)
    config.write_text(SETTINGS_TOML, encoding="utf-8")  # marks the directory as the demo's before it is filled
    (directory / "inputs" / "goals.csv").write_text(GOALS_CSV, encoding="utf-8")
    yesterday = datetime.now(UTC).date() - timedelta(1)
    auctions.write_logs(directory / "inputs", Market(effects=EFFECTS), list_days_ending(yesterday, DAY_COUNT))
    sources = {
        kind: pattern
        for write_input in INPUT_WRITERS
        for kind, pattern in write_input(directory / "inputs", yesterday).items()
    }
    config.write_text(
        SETTINGS_TOML + "".join(f'{kind} = "inputs/{pattern}"\n' for kind, pattern in sources.items()), encoding="utf-8"
    )
    return config, yesterday


def list_headlines(store: Store, run: Run) -> list[str]:
    """Return a line for each stage of `run`, ending with the report's path."""
    lines = []
    for outcome in run.stages:
        if outcome.state == "failed":
            lines.append(f"{outcome.step}: Skipped, because a pretrained model is unavailable. {outcome.message}")
        elif outcome.step == "report" and outcome.state != "skipped":
            manifest = get_published_manifest(store, "report", outcome.day)
            lines.append(f"report: {ReportMetadata.from_manifest(manifest).address}")
        else:
            lines.append(f"{outcome.step}: {outcome.message}")
    return lines
