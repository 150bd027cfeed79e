"""Ways to damage a file of a local store."""

from pathlib import Path


def flip_middle_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE_FUNCTIONS = {
    "truncate": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zero": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "delete": Path.unlink,
}


def get_store_path(project, key=""):
    return project.store.bucket.local_directory / key


def get_object_path(project, name, day, table):
    """Return the path of the first object of `table`, or of the manifest if `table` is None."""
    head = project.store.get_head(name, day)
    return get_store_path(project, head.tables[table][0].key if table else head.key)
