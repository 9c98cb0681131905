"""The code that reads and changes weights: the levers, the repair, the metrics and the trainer."""
