"""The auction rule, joint replay and response curves."""
