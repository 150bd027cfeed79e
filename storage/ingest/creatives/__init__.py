"""Ingest of creatives and their images."""
