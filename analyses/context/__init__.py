"""The contextual click model."""
