"""Array type aliases, and the decorators that compile every numba kernel with the same options."""

import functools
import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

Function = TypeVar("Function", bound=Callable[..., Any])


@functools.cache
def _compute_source_digest() -> str:
    """Hash this package's source files, because a kernel embeds functions and constants from other files."""
    paths = sorted(Path(__file__).parent.rglob("[a-z_]*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()[:16]


class _KernelCacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        # In the name, not the index: numba writes the index first, which briefly makes an old data file current.
        return f"{super().get_filename_base(fullname, abiflags)}.{_compute_source_digest()}"


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """numba's disk cache, invalidated by a change to any source file instead of only the kernel's own."""

    _impl_class = _KernelCacheImpl

    def save_overload(self, signature: object, compile_result: object) -> None:
        with suppress(OSError):  # a full disk only costs a compilation in the next process
            for path in Path(self.cache_path).glob(f"{self._impl.filename_base.partition('-')[0]}-*.nb[ic]"):
                if _compute_source_digest() not in path.name:
                    path.unlink(missing_ok=True)
            super().save_overload(signature, compile_result)


def compile_kernel(function: Function) -> Function:
    """Compile `function` on first use, cache the machine code on disk, and release the GIL while it runs.

    fastmath is off because ties between scores depend on the exact order of operations.
    """
    kernel = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no cache directory is writable, so each process compiles the kernel
        kernel._cache = _KernelCache(function)
    return cast(Function, kernel)


def inline_kernel(function: Function) -> Function:
    """Compile `function` so that it is inlined into each kernel that calls it."""
    return cast(Function, numba.njit(forceinline=True, error_model="numpy")(function))
