"""Helpers for tests of ingest."""

from bidwright.storage.ingest.metadata import AuctionsMetadata


def read_store_files(project):
    """Return the bytes of every file in the project's local store, by path."""
    paths = project.store.bucket.local_directory.rglob("*")
    return {path: path.read_bytes() for path in paths if path.is_file()}


def get_auctions_metadata(project, day):
    return AuctionsMetadata.from_manifest(project.store.find_manifest("auctions", day))
