"""The sections on a transformer's depth: its blocks, and MAP."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from vitprune.outputs import wording
from vitprune.outputs.report.markup import Html, Section, badge, remark, tag
from vitprune.outputs.report.run import RunRecord

# Past this share of the colour scale, dark text is the easier to read.
LIGHT_FROM = 0.6


def blocks(run: RunRecord) -> Section | None:
    plan, depth = run.result.plan, run.depth
    if plan is None or depth is None:
        return None
    # An empty plan is worth showing only where it was the depth that could have changed.
    if not (plan.attention or plan.gelu or plan.merge or plan.image_size or run.profile):
        return None

    def site(name: str, is_removed: bool) -> Html:
        return tag("del", name, title="removed") if is_removed else tag("span", name, title="kept")

    drawn = (
        tag(
            "li",
            tag("b", str(block)),
            site("attention", block in plan.attention),
            site("GELU", block in plan.gelu),
            tag("small", f"\N{MINUS SIGN}{merged} tokens") if merged else None,
        )
        for block, merged in enumerate(plan.merges(depth))
    )
    words = (
        f"Of {depth} blocks, {len(plan.attention)} lose their attention layer and {len(plan.gelu)} their "
        "GELU. Those are struck out below."
    )
    if plan.merge:
        words += f" {sum(plan.merge)} tokens are merged away ({plan.merge_kind})."
    if plan.image_size:
        words += f" Images shrink to {plan.image_size} px."
    if plan.linear_precision:
        words += f" The linear layers are quantized to {plan.linear_precision}."
    body = [tag("p", words), tag("ol", *drawn, class_="blocks")]
    if shares := wording.lever_shares(run.result):
        body.append(remark(f"{shares}."))
    return Section("blocks", "What was removed", body)


def map_surface(run: RunRecord) -> Section | None:
    if run.profile is None or run.map_accuracy is None:
        return None
    accuracy, plan = run.map_accuracy - run.map_accuracy[0, 0] * run.result.may_be_seen, run.result.plan
    shades = (accuracy - accuracy.min()) / (np.ptp(accuracy) or 1)
    samples = run.profile.trained_walks or [each for each in run.profile.samples if each.origin != "site"]
    sampled = {(len(each.plan.attention), len(each.plan.gelu)) for each in samples}
    chosen = None if plan is None else (len(plan.attention), len(plan.gelu))

    def cell(*counts: int) -> Html:
        marks = ["sampled"] * (counts in sampled) + ["chosen"] * (counts == chosen)
        colour = "#000" if shades[counts] > LIGHT_FROM else "#fff"
        style = f"color:{colour};background:{to_hex(colormaps['viridis'](shades[counts]))}"
        return tag("td", f"{accuracy[counts]:z.0f}", class_=" ".join(marks) or None, style=style)

    side = range(len(accuracy))
    head = tag("tr", tag("td"), *(tag("th", str(gelu), scope="col") for gelu in side))
    rows = (
        tag("tr", tag("th", str(attention), scope="row"), *(cell(attention, gelu) for gelu in side))
        for attention in side
    )
    recovered = "finetuning" if run.profile.trained_walks else "a quick repair"
    words = (
        f" {run.metric_heading} after {recovered}, by the number of attention layers removed "
        "(down) and of GELUs removed (across). Plans were measured at the underlined counts; "
        "far from those, it is an extrapolation."
    )
    body = [
        remark(badge("predicted"), words, " The chosen plan's counts are framed." if chosen else None),
        tag("div", tag("table", head, *rows, class_="heat"), class_="scroll"),
    ]
    return Section("map", "The MAP surface", body)
