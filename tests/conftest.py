import os

import pytest
from hypothesis import settings

from tests.support.servers import s3  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("BIDWRIGHT_", "AWS_"))]:
        monkeypatch.delenv(name)
