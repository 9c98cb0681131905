"""Channel pruning of any model: the coupled groups, their importance and their removal."""
