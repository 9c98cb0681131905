"""`vitprune export`: a run's model as a file for serving, which is opened again and judged like a run."""
