"""The searchers, one in each file, and the loop that evaluates their proposals."""
