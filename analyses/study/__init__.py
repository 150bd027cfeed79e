"""The baselines and the statistics of the paper's comparisons."""
