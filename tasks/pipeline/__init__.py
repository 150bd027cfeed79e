"""The graph of stages, and how it is run, scheduled and inspected."""
