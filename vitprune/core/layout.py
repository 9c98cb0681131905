"""The shapes of a model's parts: its blocks, its layers, and its groups of coupled channels."""

from dataclasses import dataclass
from typing import Literal, get_args

from vitprune.core.errors import InputError
from vitprune.core.limits import check_depth, check_range
from vitprune.core.plan import Plan, Precision, grid_side

GroupKind = Literal["channels", "heads", "ffn", "embedding"]
GROUP_KINDS: tuple[GroupKind, ...] = get_args(GroupKind)
# The shares of its channels that a group can keep. A *level* is a place in this list, or else `REMOVED`.
KEPT_SHARES = (1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8)
REMOVED = len(KEPT_SHARES)


@dataclass(frozen=True)
class BlockShape:
    """One block's tokens, the channels of each token, and those inside its FFN."""

    tokens: int
    width: int
    hidden: int


@dataclass(frozen=True)
class Layout:
    """The shapes of a transformer's blocks, from which its token counts follow.

    `live_tokens` is how many leading tokens the head reads, or None when it reads them all.
    `prefix_tokens` are the class and register tokens. `image_size` is None unless images are square.
    """

    blocks: tuple[BlockShape, ...]
    size_bytes: int
    live_tokens: int | None = None
    prefix_tokens: int = 1
    patch_size: int = 1
    image_size: int | None = None

    def __post_init__(self) -> None:
        check_depth(self.depth, "The profile's layout")
        sizes = [size for block in self.blocks for size in (block.tokens, block.width, block.hidden)]
        check_range("size", [self.patch_size, self.size_bytes, self.live_tokens, *sizes], 1)

    @property
    def depth(self) -> int:
        return len(self.blocks)

    def patches(self, image_size: int | None = None) -> int:
        if image_size is None:
            return self.blocks[0].tokens - self.prefix_tokens
        return grid_side(image_size, self.patch_size) ** 2

    def tokens_left(self, plan: Plan) -> list[int]:
        """The tokens that enter each block, and then those that leave the last; dead ones included."""
        if plan.image_size is None and not plan.merge:
            plan.check_fits(self.depth)
            return [block.tokens for block in (*self.blocks, self.blocks[-1])]
        patches = plan.patches_left(self.patches(plan.image_size), self.depth)
        return [self.prefix_tokens + count for count in patches]


@dataclass(frozen=True)
class GroupFacts:
    """Channels that must go together, named after the first layer that writes them.

    Attributes:
        widths: That layer's outputs at each of `KEPT_SHARES`.
        errors: The estimated squared error of the logits at each of those, and then with all gone.
        block: The block of which the group is a site, if it can be removed as a whole.
    """

    name: str
    kind: GroupKind
    widths: tuple[int, ...]
    errors: tuple[float, ...]
    block: int | None = None

    def __post_init__(self) -> None:
        if not len(self.widths) == len(self.errors) - 1 == REMOVED:
            raise InputError(f"The group {self.name} needs {REMOVED} widths, and one error more.")
        check_range("width", self.widths, 1)
        check_range("error", self.errors, 0, 1e30)

    def is_removed_by(self, plan: Plan) -> bool:
        return self.block in (plan.attention if self.kind == "heads" else plan.gelu)


@dataclass(frozen=True)
class KernelCost:
    """The time of a layer's kernel alone, with these shares of its inputs, its outputs and its rows."""

    precision: Precision
    input_share: float
    output_share: float
    latency_ms: float
    row_share: float = 1.0


@dataclass(frozen=True)
class LayerFacts:
    """A convolution or a linear layer, which gives `outputs` channels at `rows` places of an image.

    Attributes:
        reads: The share of its inputs that each group holds. `writes` is the same for its outputs.
        errors: The estimated squared error of the logits at each lower precision that has a kernel.
        site: The site that it is a part of: twice its block, and one more in an FFN.
    """

    name: str
    is_convolution: bool
    inputs: int
    outputs: int
    rows: int
    weights: int
    reads: dict[str, float]
    writes: dict[str, float]
    errors: dict[Precision, float]
    costs: tuple[KernelCost, ...]
    site: int | None = None

    def __post_init__(self) -> None:
        check_range("size", (self.inputs, self.outputs, self.rows, self.weights), 1)
        check_range("latency", (cost.latency_ms for cost in self.costs), 1e-12)
