"""Predicting an ad's conversion rate from its image."""
