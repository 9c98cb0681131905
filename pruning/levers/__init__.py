"""The levers, in the order in which they apply to a model."""

from vitprune.pruning.levers.base import Lever
from vitprune.pruning.levers.bits import Bits
from vitprune.pruning.levers.depth import Depth
from vitprune.pruning.levers.resolution import Resolution
from vitprune.pruning.levers.tokens import Tokens
from vitprune.pruning.levers.width import Width

LEVERS: dict[str, Lever] = {
    "width": Width(),
    "depth": Depth(),
    "tokens": Tokens(),
    "resolution": Resolution(),
    "bits": Bits(),
}
