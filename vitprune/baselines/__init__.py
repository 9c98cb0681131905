"""The baselines: the dense model after each conversion that needs no search."""
