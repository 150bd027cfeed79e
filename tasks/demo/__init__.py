"""The synthetic project of `bidwright demo`."""
