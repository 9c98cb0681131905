"""The searchers. Each is a function from a `Problem` to proposed plans."""
