"""Predictions for JointCompress-v0, whose plans have an action for each layer."""
