"""Ingest of auction logs."""
