"""A seeded synthetic market that exposes the true click and conversion rates, which no real log has."""
