import subprocess
import sys
import tempfile
from pathlib import Path

from bidwright.storage.temp_directories import create_temp_directory

HOLDER_SCRIPT = """
from bidwright.storage.temp_directories import create_temp_directory
with create_temp_directory() as path:
    (path / "run").write_text("rows")
    print(path, flush=True)
    input()
"""


def test_create_temp_directory_removes_only_those_of_dead_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    (other := tmp_path / "bidwright-other").mkdir()
    command = [sys.executable, "-c", HOLDER_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        held = Path(process.stdout.readline().strip())
        with create_temp_directory() as first, create_temp_directory() as second:
            assert {*tmp_path.iterdir()} == {other, held, first, second}
        process.kill()
    assert (held / "run").exists()
    with create_temp_directory():
        assert not held.exists()
    assert [*tmp_path.iterdir()] == [other]
