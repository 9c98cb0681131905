"""The five stages of a run, which `pipeline` calls in order."""
