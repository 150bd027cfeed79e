"""Benchmarks of Bidwright against peer implementations. `make bench` runs them; see docs/benchmarks.md."""
