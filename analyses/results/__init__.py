"""Statistical models that estimate the cost per result of advertising segments."""
