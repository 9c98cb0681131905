"""What users bring: models, checkpoints, images and tables."""
