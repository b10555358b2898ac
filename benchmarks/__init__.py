"""Benchmarks of speed, memory and numerical agreement against baselines. Run them with `python -m`."""
