"""Exporting, running and timing a model on the runtime that it is deployed with."""
