"""Width pruning of any model: what is coupled, what matters, how to cut it, and how to mend the cut."""
