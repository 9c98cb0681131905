"""A finished run's model in use: its predictions, its measurement elsewhere, and its export."""
