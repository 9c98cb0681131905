import numpy as np
import pytest
import torch
from timm.layers import Attention
from timm.models.vision_transformer import ResPostBlock
from torch import nn
from torch.nn import functional

import vitprune
from tests.helpers import random_images, randomise, tiny_vit
from vitprune import InputError, Plan
from vitprune.core.plan import MERGE_KINDS
from vitprune.pruning import token_merging
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.sizes import describe_layout, serialised
from vitprune.pruning.token_merging import Stream, TokenMerge, attend_with_projections

VARIANTS = [
    {},
    {"qkv_bias": False},
    {"reg_tokens": 2},
    {"global_pool": "avg", "class_token": False},
    {"block_fn": ResPostBlock},
    {"name": "deit_tiny_distilled_patch16_224"},
]
ATTENTION, TOKENS = tiny_vit().blocks[0].attn.requires_grad_(False), random_images(1, side=24)[:, 0, :17]
QUERIES, KEYS, _ = ATTENTION.qkv(TOKENS[0]).view(17, 3, 2, 12).unbind(1)
SIMILARITY = functional.cosine_similarity(KEYS.mean(1)[:, None], KEYS.mean(1), dim=2)
CLASS_ATTENTION = (torch.einsum("hd,nhd->hn", QUERIES[0], KEYS) / 12**0.5).softmax(1).mean(0)
PROJECTIONS = attend_with_projections(ATTENTION, TOKENS, None)[1]


@pytest.mark.parametrize("arguments", [{}, {"qk_norm": True}, {"scale_norm": True}, {"gated": True}], ids=str)
def test_attending_openly_equals_timms_attention(arguments):
    attention, bias = (
        randomise(Attention(24, 2, norm_layer=nn.LayerNorm, **arguments)),
        CLASS_ATTENTION[None, None, None],
    )
    torch.testing.assert_close(
        attend_with_projections(attention, TOKENS, bias)[0], attention(TOKENS, attn_mask=bias)
    )


def test_tome_equals_bipartite_matching_done_by_loops():
    partner = {odd: max(range(2, 17, 2), key=lambda even: SIMILARITY[odd, even]) for odd in range(1, 17, 2)}
    merged = sorted(partner, key=lambda odd: -SIMILARITY[odd, partner[odd]])[:5]
    groups = [
        [kept, *(odd for odd in merged if partner[odd] == kept)] for kept in range(17) if kept not in merged
    ]
    stream = TokenMerge("tome", 5, prefix_tokens=1)(Stream(TOKENS), PROJECTIONS)
    torch.testing.assert_close(stream.tokens[0], torch.stack([TOKENS[0, group].mean(0) for group in groups]))


def test_gtp_spreads_the_least_attended_tokens_over_their_nearest_neighbours():
    dropped = sorted(range(1, 17), key=lambda token: CLASS_ATTENTION[token])[:5]
    kept = [token for token in range(17) if token not in dropped]
    expected = torch.eye(17)
    for token in dropped:
        nearest = sorted(kept[1:], key=lambda other: -SIMILARITY[token, other])[: token_merging.NEIGHBOURS]
        expected[nearest, token] = token_merging.PROPAGATED_SHARE / token_merging.NEIGHBOURS
    stream = TokenMerge("gtp", 5, prefix_tokens=1)(Stream(TOKENS), PROJECTIONS)
    torch.testing.assert_close(stream.sources[0], expected[kept])


def test_ward_equals_its_criterion_worked_by_loops():
    patches = range(1, 17)
    weights = (
        token_merging.ATTENTION_SHARE * CLASS_ATTENTION / CLASS_ATTENTION[1:].sum()
        + (1 - token_merging.ATTENTION_SHARE) / 16
    )

    def cost(one, other):
        distance = 1 - functional.cosine_similarity(KEYS[one].flatten(), KEYS[other].flatten(), dim=0)
        return distance * weights[one] * weights[other] / (weights[one] + weights[other])

    def cheapest(one):
        return min((cost(one, other) for other in patches if weights[other] > weights[one]), default=np.inf)

    merged = sorted(patches, key=cheapest)[:7]
    groups = {token: [token] for token in range(17) if token not in merged}
    for token in merged:
        groups[min(list(groups)[1:], key=lambda other: cost(token, other))].append(token)
    members = [TOKENS[0, group] for group in groups.values()]
    expected = [each.sum(0) / each.sum(0).norm() * each.norm(dim=1).mean() for each in members]
    stream = TokenMerge("ward", 7, prefix_tokens=1)(Stream(TOKENS), PROJECTIONS)
    torch.testing.assert_close(stream.tokens[0], torch.stack(expected))
    assert stream.sizes[0].tolist() == list(map(len, members))


@pytest.mark.parametrize("kind", ["tome", "ward"])
@pytest.mark.parametrize("arguments", VARIANTS, ids=str)
@pytest.mark.parametrize("drop_dead_tokens", [False, True])
def test_merging_equal_tokens_changes_nothing(kind, arguments, drop_dead_tokens):
    """This holds only if attention and pooling both weigh a token by its parts."""
    dense = tiny_vit(**arguments)
    nn.init.zeros_(dense.pos_embed)
    patches = random_images(4, side=4)
    images = torch.cat([patches[0].repeat(1, 3, 4), patches[1].repeat(1, 1, 4)], dim=1)[None]
    merging = Pruner(dense, drop_dead_tokens).prune(Plan(merge=(6, 2), merge_kind=kind))
    torch.testing.assert_close(merging(images), dense(images), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", MERGE_KINDS)
@pytest.mark.parametrize("arguments", VARIANTS, ids=str)
def test_each_ffn_sees_the_tokens_that_the_layout_counts(kind, arguments):
    dense, plan = tiny_vit(**arguments), Plan((1,), (2,), image_size=12, merge=(4, 2, 1, 1), merge_kind=kind)
    pruned, seen = vitprune.apply(dense, plan), []
    for block in pruned.blocks:
        block.mlp.register_forward_hook(lambda module, inputs, output: seen.append(output.shape[1]))
    assert pruned(random_images(2, side=12)).isfinite().all()
    assert seen == describe_layout(Pruner(dense), (3, 16, 16)).tokens_left(plan)[1:]
    assert np.diff(seen).tolist() == [-2, -1, -1]


def test_image_size_equals_timms_own_and_leaves_the_dense_model_alone():
    dense, resized, images = tiny_vit(), tiny_vit(), random_images(3, side=12)
    resized.set_input_size((12, 12))
    torch.testing.assert_close(vitprune.apply(dense, Plan(image_size=12))(images), resized(images))
    assert (serialised(dense), dense.patch_embed.img_size) == (serialised(tiny_vit()), (16, 16))


@pytest.mark.parametrize(
    "plan",
    [
        Plan(image_size=8),
        Plan(merge=(8, 4, 2)),
        *(Plan((1,), (2,), 12, (4, 2), kind) for kind in ("gtp", "ward")),
    ],
    ids=str,
)
@torch.no_grad()
def test_repair_lowers_the_error_of_a_setting_on_unseen_images(plan):
    dense = tiny_vit()
    smooth = functional.interpolate(random_images(500, side=3), size=16, mode="bicubic")
    calibration, held_out = smooth.split(400)
    seen = functional.interpolate(held_out, size=plan.image_size or 16, mode="bicubic", antialias=True)
    bare, repaired = (
        functional.mse_loss(vitprune.apply(dense, plan, images)(seen), dense(held_out))
        for images in (None, calibration)
    )
    assert repaired < 0.8 * bare


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (Plan(merge=(8, 5)), "at most half of the 8"),
        (Plan(merge=(1,) * 5), "blocks are 0 to 3"),
        (Plan(image_size=10), "multiple of the patch size 4"),
    ],
)
def test_setting_that_does_not_fit_is_refused(plan, cause):
    with pytest.raises(InputError, match=cause):
        vitprune.apply(tiny_vit(), plan)
