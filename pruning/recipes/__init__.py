"""The finetuning recipes, by the names of `--recipe`."""
