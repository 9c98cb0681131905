"""Predictions for plans of widths and precisions."""
