"""Ours against each baseline. `python -m benchmarks.speed` prints one table."""
