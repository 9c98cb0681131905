"""The Gymnasium environments. Importing `vitprune` registers their IDs."""
