"""Ingest of files that a user names, and of those under `[sources]`."""
