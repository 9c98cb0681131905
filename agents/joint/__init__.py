"""The searchers of JointCompress-v0."""
