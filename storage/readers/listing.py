"""Lists the objects that an input's URL may refer to, independently of unrelated keys in the bucket."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import obstore
from obstore.exceptions import InvalidPathError

from bidwright.storage.errors import InvalidInputError, UnavailableError
from bidwright.storage.store.bucket import Bucket, ObjectInfo

if TYPE_CHECKING:
    from obstore import ObjectMeta

ListObjects = Callable[[Bucket, str], Sequence[ObjectInfo]]


class InputBucket(Bucket):
    """A bucket that other programs write, so it may contain directory markers and keys that obstore rejects."""

    def find_object(self, key: str) -> ObjectInfo | None:
        """Return the object with exactly this key, or None."""
        with self._open_client("read", key) as client, suppress(FileNotFoundError):
            return _to_object_info(obstore.head(client, key))
        return None

    def list_tree(
        self, prefix: str, is_relevant: Callable[[str], object], list_objects: ListObjects
    ) -> list[ObjectInfo]:
        """Return the objects under `prefix`. An invalid key is an error only in a directory that `is_relevant`."""
        try:
            return list(list_objects(self, prefix))
        except UnavailableError as error:
            if not isinstance(error.__context__, InvalidPathError):
                raise
        # One invalid key fails a whole recursive listing, so list each subdirectory separately.
        with self._open_client("list", prefix) as client:
            try:
                listing = obstore.list_with_delimiter(client, prefix or None)
            except InvalidPathError as error:
                reason = str(error).partition("\n")[0]
                raise InvalidInputError(
                    f"Cannot list {self.get_address(prefix)}: {reason}. Rename that key, or name each file in full."
                ) from None
        objects = [*map(_to_object_info, listing["objects"])]
        for directory in filter(is_relevant, listing["common_prefixes"]):
            objects += self.list_tree(directory, is_relevant, list_objects)
        return objects

    def is_directory_marker(self, info: ObjectInfo) -> bool:
        """Return whether `info` is an empty object that marks a directory. It is listed without its slash."""
        if info.size:
            return False
        return not PurePosixPath(info.key).suffix or info.key.endswith("_$folder$") or not self.find_object(info.key)


def _to_object_info(item: "ObjectMeta") -> ObjectInfo:
    return ObjectInfo(item["path"], item["size"], item["last_modified"], item["e_tag"])
