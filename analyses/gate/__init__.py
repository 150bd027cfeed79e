"""Checks on a plan and its logs, before the plan may go live."""
