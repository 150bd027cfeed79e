"""Forecasts of a plan, and comparisons of strategies with confidence intervals."""
