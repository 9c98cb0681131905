"""The module path of JointCompress-v0's released entry point."""
