"""Stores that earlier releases wrote can still be read in full and written to."""

import json
import tarfile
from pathlib import Path

import pytest

from bidwright import BidwrightError, Project
from bidwright.storage.ingest.metadata import AuctionsMetadata, ImpressionsMetadata
from bidwright.storage.store.manifests import STORE_FORMAT
from bidwright.tasks.bids import BidsMetadata
from bidwright.tasks.context import ContextMetadata
from bidwright.tasks.creatives import CreativesMetadata
from bidwright.tasks.curves import CurvesMetadata
from bidwright.tasks.evaluation import EvaluationMetadata
from bidwright.tasks.gate import GateMetadata
from bidwright.tasks.report import ReportMetadata
from bidwright.tasks.results import ResultsMetadata
from tests.support.clock import set_modified_day, set_today
from tests.support.store_archives import DAY, compute_digest

ARCHIVES = sorted(Path(__file__).parent.glob("stores/format-*.tar.xz"))
METADATA_CLASSES = {
    "auctions": AuctionsMetadata,
    "impressions": ImpressionsMetadata,
    "curves": CurvesMetadata,
    "bids": BidsMetadata,
    "gate": GateMetadata,
    "evaluation": EvaluationMetadata,
    "results": ResultsMetadata,
    "creatives": CreativesMetadata,
    "context": ContextMetadata,
    "report": ReportMetadata,
}


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def directory(request, tmp_path, monkeypatch):
    set_today(monkeypatch, DAY)
    with tarfile.open(request.param) as tar_file:
        tar_file.extractall(tmp_path, filter="data")
    set_modified_day(tmp_path, DAY)
    return tmp_path


def test_every_store_format_has_archive():
    assert {f"format-{number}.tar.xz" for number in range(1, STORE_FORMAT + 1)} <= {path.name for path in ARCHIVES}


def test_old_store_returns_recorded_outputs(directory):
    project, answers = (Project(directory / "bidwright.toml"), json.loads((directory / "answers.json").read_text()))
    assert answers["tables"].keys() >= {"curves", "bids", "cost_per_result", "creative_scores", "context_models"}
    for name, table in answers["tables"].items():
        assert compute_digest(project.table(name, DAY), table["columns"]) == table["digest"], name
    assert project.replay(DAY).ads["cost"].to_pylist() == pytest.approx(answers["replayed_cost"])
    assert project.score_context(directory / "rows.parquet")["pctr"].to_pylist() == pytest.approx(
        answers["pctr"], rel=1e-4
    )
    scored = project.score_creatives(directory / "image.png")["predicted_cr"].to_pylist()
    assert scored == pytest.approx(answers["predicted_cr"], rel=1e-2)


def test_old_store_supports_ingest_rollback_prune_and_run(directory):
    project = Project(directory / "bidwright.toml")
    before = project.replay(DAY).ads
    (directory / "late.csv").write_text(
        f"timestamp,auction_id,ad_id,bid,pctr,pcvr,item_price,keyword_bid\n{DAY}T23:00,999999,late,1,0.5,0.1,10,1\n"
    )
    project.ingest("auctions", directory / "late.csv")
    assert f"plan for {DAY}" in project.rollback()
    project.prune()
    states = {outcome.step: outcome.state for outcome in project.run(DAY).outcomes}
    assert (states["bids"], states["handover"]) == ("done", "skipped")
    assert {states[name] for name in ("results", "creatives", "context")} <= {"done", "unchanged"}
    assert project.replay(DAY).ads[: len(before)].equals(before)


def test_metadata_classes_keep_stored_keys(directory):
    store = Project(directory / "bidwright.toml").store
    for name, metadata_class in METADATA_CLASSES.items():
        manifest = store.get_head(name, DAY)
        written = metadata_class.from_manifest(manifest).model_dump(mode="json", exclude_unset=True)
        assert written.items() <= manifest.metadata.items(), name
        assert manifest.metadata.keys() - written.keys() <= {"split", "days"}  # only 0.1.0's context has them
        required_key = next(key for key in written if key not in ("notes", "encoder"))
        incomplete = {key: value for key, value in manifest.metadata.items() if key != required_key}
        with pytest.raises(BidwrightError, match=f"the key '{required_key}' is missing"):
            metadata_class.from_manifest(manifest.model_copy(update={"metadata": incomplete}))
