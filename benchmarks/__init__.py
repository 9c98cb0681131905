"""Measurements behind `docs/benchmarks.md`. They take minutes to hours, and need the cores to themselves."""
