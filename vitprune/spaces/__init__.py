"""The search spaces, by their environments' IDs."""

from typing import Any

from vitprune.core.config import DEPTH_ENV, JOINT_ENV
from vitprune.spaces.base import SearchSpace
from vitprune.spaces.layers import LayerSpace
from vitprune.spaces.sites import SiteSpace

SPACES: dict[str, type[SearchSpace[Any]]] = {DEPTH_ENV: SiteSpace, JOINT_ENV: LayerSpace}
