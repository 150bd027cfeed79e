import pytest

from tests.support.services import _isolated_environment  # noqa: F401


@pytest.fixture(autouse=True)
def _isolated_prefect_profiles(monkeypatch, tmp_path):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
