"""The source files of each auction row, so that a changed file can replace only its own rows."""

import json
import threading

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


class RowProvenance:
    """A thread-safe table of origins. An origin is an integer that stands for a set of file names."""

    def __init__(self) -> None:
        self._files_by_origin: list[frozenset[str]] = []
        self._origin_by_files: dict[frozenset[str], int] = {}
        self._lock = threading.Lock()

    def add_file(self, name: str) -> int:
        """Return a new origin for a file that is being ingested, even if rows of that name are stored."""
        with self._lock:
            self._files_by_origin.append(frozenset([name]))
            return len(self._files_by_origin) - 1

    def get_stored_origin(self, files: frozenset[str]) -> int:
        """Return the origin of stored rows that came from `files`."""
        with self._lock:
            if files not in self._origin_by_files:
                self._origin_by_files[files] = len(self._files_by_origin)
                self._files_by_origin.append(files)
            return self._origin_by_files[files]

    def describe_origin(self, origin: int) -> str:
        """Return a file name of `origin`, for an error message."""
        name = min(self._files_by_origin[origin])
        return (
            f"{name} (already stored)" if self._origin_by_files.get(self._files_by_origin[origin]) == origin else name
        )

    def merge_origins(self, first: NDArray[np.int32], second: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return, element by element, the origin with the files of both `first` and `second`."""
        pairs, index = np.unique(first.astype(np.int64) << 32 | second, return_inverse=True)
        merged = [
            self.get_stored_origin(self._files_by_origin[pair >> 32] | self._files_by_origin[pair & 0xFFFFFFFF])
            for pair in pairs
        ]
        return np.array(merged, np.int32)[index]

    def to_table(self, origins: NDArray[np.int32]) -> pa.Table:
        """Return the stored, run-length encoded form of each row's origin."""
        starts = np.append(0, np.flatnonzero(origins[1:] != origins[:-1]) + 1)
        used, index = np.unique(origins[starts], return_inverse=True)
        names = pa.array([json.dumps(sorted(self._files_by_origin[origin])) for origin in used])
        files = pa.DictionaryArray.from_arrays(index.astype(np.int32), names)
        return pa.table({"files": files, "rows": np.diff(starts, append=len(origins))})

    def from_table(self, table: pa.Table, dropped_files: frozenset[str]) -> NDArray[np.int32]:
        """Return each stored row's origin without `dropped_files`, or -1 if no file remains."""
        files = table["files"].combine_chunks()
        remaining_files = [frozenset(json.loads(names)) - dropped_files for names in files.dictionary.to_pylist()]
        origins = np.array([self.get_stored_origin(names) if names else -1 for names in remaining_files], np.int32)
        return np.repeat(origins[files.indices.to_numpy()], table["rows"].to_numpy())
