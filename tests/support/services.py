"""Fixtures for tests that start a Prefect server or a Dask cluster."""

import os

import pytest

from bidwright.launcher import start_services


@pytest.fixture(scope="module", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Remove the variables that configure external services, but keep telemetry disabled."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("PREFECT_", "BIDWRIGHT_", "AWS_"))]:
            if not name.endswith(("_TELEMETRY", "_ANALYTICS_ENABLED")):
                patch.delenv(name)
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect")))
        yield


@pytest.fixture(scope="module")
def services(_isolated_environment):
    """One server and cluster for a test module. Subprocesses find both through the environment."""
    with start_services(ui_port=0, workers=2) as running_services:
        yield running_services


@pytest.fixture
def use_project(services, monkeypatch):
    """A function that points flows at the project in a directory."""
    monkeypatch.setenv("BIDWRIGHT_DASK_ADDRESS", services.dask_address)
    return lambda directory: monkeypatch.setenv("BIDWRIGHT_CONFIG", str(directory / "bidwright.toml"))
