"""The section on the widths and precisions of JointCompress-v0."""

from vitprune.outputs.report.markup import MISSING, Section, remark, table, tag
from vitprune.outputs.report.run import RunRecord


def widths_and_precisions(run: RunRecord) -> Section | None:
    plan, profile = run.result.plan, run.joint_profile
    if plan is None or not plan.is_joint:
        return None
    widths, precisions = plan.widths or {}, plan.precisions or {}
    dense = {layer.name: layer.outputs for layer in profile.layers} if profile else {}

    def kept(name: str) -> str:
        return f"{widths[name]:,}" + (f" of {dense[name]:,}" if dense else "") if name in widths else MISSING

    rows = (
        (tag("bdi", name), kept(name), precisions.get(name, "float32"))
        for name in dense or sorted({*widths, *precisions})
        if name in widths or name in precisions
    )
    words = (
        "The layers that the plan names. Those that share channels with a channel-pruned one shrink with it."
    )
    return Section(
        "layers", "Widths and precisions", [remark(words), table(("Layer", "Outputs", "Precision"), rows)]
    )
