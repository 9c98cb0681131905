"""JointCompress-v0."""
