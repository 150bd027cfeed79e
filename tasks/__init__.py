"""The stages, each of which reads the store, calls an analysis and writes tables; their graph; and `Project`."""
