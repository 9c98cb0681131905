"""The stages of a run in JointCompress-v0."""
