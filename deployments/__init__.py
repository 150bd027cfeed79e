"""The served deployments and their schedule."""
