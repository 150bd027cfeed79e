"""Ingest of the `results` input: Meta and Google Ads exports."""
