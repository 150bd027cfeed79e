"""Ingest of impression logs."""
