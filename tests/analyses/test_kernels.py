"""The kernel cache, on a copy of `kernels.py` in a temporary package."""

import os
import shutil
import subprocess
import sys

import pytest

from bidwright.analyses import kernels

HELPER_SOURCE = "from kernels import inline_kernel\n@inline_kernel\ndef get_factor():\n    return {}\n"
KERNEL_SOURCE = """
from helper import get_factor
from kernels import compile_kernel
@compile_kernel
def scale_value(value):
    return value * get_factor()
print(scale_value(10), len(scale_value.stats.cache_hits))
"""


@pytest.fixture
def run_kernel(tmp_path):
    """Return a function that runs the kernel in a new process, and returns its result and its cache hit count."""
    shutil.copy(kernels.__file__, tmp_path)
    (tmp_path / "main.py").write_text(KERNEL_SOURCE)
    environment = os.environ | {"NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path / "main.py" / "cache")}

    def run_with_factor(factor):
        (tmp_path / "helper.py").write_text(HELPER_SOURCE.format(factor))
        output = subprocess.check_output([sys.executable, "-B", tmp_path / "main.py"], env=environment)
        return tuple(map(int, output.split()))

    return run_with_factor


def test_compile_kernel_recompiles_after_inlined_helper_changes(run_kernel, tmp_path):
    assert [run_kernel(2), run_kernel(2), run_kernel(3)] == [(20, 0), (20, 1), (30, 0)]
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


def test_compile_kernel_runs_without_writable_cache_directory(run_kernel, tmp_path):
    (tmp_path / "__pycache__").touch()  # permissions would not stop root
    assert run_kernel(2) == (20, 0)
