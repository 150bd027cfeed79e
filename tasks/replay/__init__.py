"""Replay of stored auction logs, in batches on the executor."""
