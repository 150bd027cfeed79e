import json
from functools import partial

import pytest
from prefect import get_client

from bidwright import BidwrightError, Project
from bidwright.analyses.simulator.market import Market
from bidwright.storage.store.bucket import Bucket
from bidwright.tasks.demo import project
from bidwright.tasks.handover.stage import LIVE_BIDS_KEY
from bidwright.tasks.pipeline.graph import ON_DEMAND_STAGES
from tests.support.projects import run_command
from tests.support.scripts import wait_until
from tests.support.servers import S3_ACCESS_KEY, S3_SECRET_KEY, start_external_cluster
from tests.support.stores import ANALYSIS_NAMES, list_differences, read_tables


@pytest.mark.slow
def test_s3_and_external_cluster_match_local_tables(tmp_path, services, s3, monkeypatch):
    monkeypatch.setattr(project, "DAY_COUNT", 2)
    monkeypatch.setattr(project, "Market", partial(Market, campaign_count=8, ads_per_campaign=4, auction_count=2000))
    config, day = project.create_demo_project(directory := tmp_path / "project")
    logs = sorted((directory / "inputs/auctions").iterdir())
    local = Project(config)
    local.run(logs[0].stem, ["bids"])
    local.run(day)
    assert {stage for stage, _, _ in read_tables(local.settings.store)} == {*ANALYSIS_NAMES} - {*ON_DEMAND_STAGES}

    for log in logs:
        Bucket(s3.url).put_object(f"logs/{log.stem}/part-0.parquet", log.read_bytes())
        log.unlink()
    with start_external_cluster(tmp_path / "cluster") as dask:
        # These workers have another working directory, so this path does not resolve for them.
        monkeypatch.chdir(directory)
        unshared_project = Project(local.settings.model_copy(update={"store": "unshared"}))
        with pytest.raises(BidwrightError, match=r"cannot see the store unshared\. Use an s3://"):
            unshared_project.run(day, client=dask)

        monkeypatch.setenv("BIDWRIGHT_STORE", f"{s3.url}/store")
        monkeypatch.setenv("BIDWRIGHT_SOURCES__AUCTIONS", f"{s3.url}/logs/{{day}}/*.parquet")
        monkeypatch.setenv("BIDWRIGHT_DASK_ADDRESS", dask.scheduler.address)
        remote = Project(config)
        remote.run(logs[0].stem, ["bids"], client=dask)
        messages = run_command(directory, "run", "--day", day).stderr
        assert all(dask.run(lambda dask_worker: dask_worker.state.executed_count).values())

    remote.prune()
    bucket = remote.store.bucket
    assert not list_differences(bucket.location, read_tables(local.settings.store))
    assert bucket.get_object(LIVE_BIDS_KEY).equals(local.store.bucket.get_object(LIVE_BIDS_KEY))
    with get_client(sync_client=True) as client:
        assert wait_until(client.read_logs)
        api_objects = [client.read_logs(), client.read_flow_runs(), client.read_task_runs(), client.read_artifacts()]
    manifest_keys = [item.key for item in bucket.list_objects("manifests") if item.key.endswith(".json")]
    manifests = [json.loads(bucket.get_object(key).to_pybytes()) for key in manifest_keys]
    everything = repr([messages, manifests, [item.model_dump() for group in api_objects for item in group]])
    assert f"{s3.url}/store/data/report/" in everything
    assert S3_SECRET_KEY not in everything
    assert S3_ACCESS_KEY not in everything
