"""The loop that makes a model faster: its image size, profile, search, finetuning and steps."""
