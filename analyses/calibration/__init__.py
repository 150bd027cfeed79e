"""Calibration of predicted clicks and sales against logged ones. docs/calibration.md describes the model."""
