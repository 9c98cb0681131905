"""A delivered model in the form that `transformers.pipeline("image-classification")` takes."""

from functools import partial
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import ImageClassifierOutput

from vitprune.core.card import ModelCard
from vitprune.data.images import Example, ImageSet
from vitprune.models.transformers_models import PROBLEM_TYPES


class PrunedConfig(transformers.PreTrainedConfig):
    model_type = "vitprune"


class PrunedImageProcessor(transformers.BaseImageProcessor):
    """The preprocessing that the run measured the model with."""

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        self._card = card

    def preprocess(self, images: Any, **_: Any) -> transformers.BatchFeature:
        pictures = images if isinstance(images, list) else [images]
        examples = [Example(partial(lambda picture: picture, each)) for each in pictures]
        return transformers.BatchFeature(
            {"pixel_values": ImageSet.of(examples, self._card).batch(len(examples))}
        )


class PrunedForImageClassification(transformers.PreTrainedModel):
    """A pruned `module` with its labels in `config`, and with its `image_processor`."""

    config_class = PrunedConfig
    main_input_name = "pixel_values"

    def __init__(self, module: nn.Module, card: ModelCard, outputs: int) -> None:
        # One logit is that of the second class, to which the pipeline applies a sigmoid.
        labels = dict(enumerate(card.labels[-outputs:]))
        problem: Any = next(name for name, task in PROBLEM_TYPES.items() if task == card.task)
        is_one_logit = card.task == "classify" and outputs == 1
        super().__init__(PrunedConfig(id2label=labels, problem_type=None if is_one_logit else problem))
        self.module = module
        self.image_processor = PrunedImageProcessor(card)

    def forward(self, pixel_values: Tensor, **_: Any) -> ImageClassifierOutput:
        return ImageClassifierOutput(logits=self.module(pixel_values).reshape(len(pixel_values), -1))


transformers.AutoModelForImageClassification.register(
    PrunedConfig, PrunedForImageClassification, exist_ok=True
)
