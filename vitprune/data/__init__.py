"""The user's images and labels: folders, tables, shards and splits."""
