"""Computes a plan of take rates from response curves and goals (CIA, arXiv 1806.05799)."""
