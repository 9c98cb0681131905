"""The released entry point of JointCompress-v0."""

from vitprune.envs.joint_compress import JointCompressEnv

__all__ = ["JointCompressEnv"]
