"""The short hash that identifies weights, images and cached results in stored files."""

import hashlib


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
