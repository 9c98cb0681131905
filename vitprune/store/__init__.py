"""The files that a run leaves: its folder, its journal and its model, and the migrations of older ones."""
