"""Predictions of a plan's accuracy, latency and size, fitted to a profile."""
