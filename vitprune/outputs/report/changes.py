"""The sections on the classes and the images that changed most."""

from vitprune.core.changes import ImageChange
from vitprune.outputs.report.markup import Content, Html, Section, badge, based, number, remark, table, tag
from vitprune.outputs.report.run import RunRecord
from vitprune.outputs.wording import METRIC_NAMES


def classes(run: RunRecord) -> Section | None:
    if not (run.changes and run.card and run.card.task == "classify"):
        return None
    title = "Classes that changed most"
    measure = "agreement" if run.result.metric == "agreement" else METRIC_NAMES["top1"]
    if not run.changes.classes:
        return Section("classes", title, [tag("p", f"No class's measured {measure} changed.")])
    rows: list[list[Content]] = [
        [
            tag("span", tag("bdi", each.label), tag("small", f"{each.images:,} image(s)")),
            number(each.dense_accuracy, "%", 1),
            number(each.pruned_accuracy, "%", 1),
            _change(each.pruned_accuracy - each.dense_accuracy),
        ]
        for each in run.changes.classes
    ]
    headers: list[Content] = [
        "Class",
        *(based(name, "measured") for name in ("Dense", run.model_name, "Points")),
    ]
    for row in (headers, *rows) if run.result.may_be_seen else ():
        del row[1:3]
    words = f"{measure.capitalize()} on the test images. A class with few images moves far by chance."
    if run.result.metric == "agreement":
        words += " An image's class is the one that the dense model picks."
    return Section("classes", title, [remark(words), table(headers, rows)])


def images(run: RunRecord) -> Section | None:
    if not (run.changes and run.changes.images):
        return None
    words = " The test images on which the two models' outputs lie furthest apart."
    shown = tag("div", *(_card(each, run) for each in run.changes.images), class_="cards images")
    return Section("images", "Images that changed most", [remark(badge("measured"), words), shown])


def _change(points: float) -> Html:
    return tag("span", f"{points:+.1f}", class_="worse" if points < 0 else "better")


def _card(image: ImageChange, run: RunRecord) -> Html:
    lines = [tag("div", "Label: ", tag("bdi", image.label))] if image.label is not None else []
    for model, answer in (("Dense", image.dense), (run.model_name, image.pruned)):
        if answer:
            label = tag("bdi", answer.label, class_=None if image.label in (None, answer.label) else "worse")
            lines.append(tag("div", f"{model}: ", label, f" ({answer.probability:.0%})"))
    if run.result.metric == "similarity":
        lines.append(tag("div", f"Similarity: {1 - image.divergence:.1%}"))
    elif not lines:
        lines.append(tag("div", f"Divergence: {image.divergence:.3g}"))
    return tag(
        "div",
        tag("img", src=f"data:image/jpeg;base64,{image.jpeg_base64}", alt=image.name),
        tag("div", *lines, tag("small", tag("bdi", image.name))),
    )
