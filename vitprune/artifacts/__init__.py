"""The files that a run delivers: the model, the changed images and the report."""
