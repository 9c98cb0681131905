"""The user's model: its libraries, checkpoints, heads and preprocessing."""
