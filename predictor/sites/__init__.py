"""Predictions for ViTPrune-v0, whose plans are masks over the sites."""
