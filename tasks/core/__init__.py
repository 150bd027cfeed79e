"""What every stage is built on: its definition, executors, outcomes, days and text formatting."""
