"""Figures, long checks and tools for tuning. `python -m benchmarks` lists them."""
