"""The package as users install it, outside the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
LAYERS = ("analyses", "deployments", "flows", "storage", "tasks")


def run_program(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    directory = tmp_path_factory.mktemp("clone")
    run_program("git", "clone", "--quiet", ROOT, directory)
    return directory


@pytest.fixture(scope="module")
def wheel(clone):
    run_program(UV, "build", "--wheel", "--python", sys.executable, cwd=clone)
    return next((clone / "dist").glob("*.whl"))


def test_wheel_contains_every_tracked_file_in_one_package(clone, wheel):
    tracked_files = run_program("git", "ls-files", "app", *LAYERS, cwd=clone).split()
    wheel_files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert wheel_files == {f"bidwright/{name.removeprefix('app/')}" for name in tracked_files}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_runs_from_installed_package(clone, wheel, tmp_path, source):
    run_program(UV, "venv", "--python", sys.executable, tmp_path / "env")
    package = wheel if source == "wheel" else f"git+{clone.as_uri()}"
    run_program(
        UV, "pip", "install", "--python", tmp_path / "env/bin/python", "--compile-bytecode", package, cwd=tmp_path
    )
    assert "ads get a take rate" in run_program(tmp_path / "env/bin/bidwright", "demo", cwd=tmp_path)
