"""A model of the transformers library, as a module from images to one tensor."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.utils import logging

from vitprune.core.errors import InputError


class TransformersModule(nn.Module):
    """It gives a classifier's logits, or a backbone's pooled features."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.training = model.training

    @classmethod
    def from_config(cls, class_name: str, config: dict[str, Any]) -> "TransformersModule":
        """The model with fresh weights."""
        kind = model_class(class_name)
        with quiet():
            return cls(kind(kind.config_class.from_dict(config, attn_implementation="eager")))

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.model(images, return_dict=True)
        return outputs.logits if "logits" in outputs else outputs.pooler_output.flatten(1)


def model_class(name: str) -> Any:
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise InputError(
            f"transformers {transformers.__version__} has no model class {name}. Upgrade transformers, or "
            "pass the module itself to vitprune.compress."
        )
    return kind


@contextmanager
def quiet() -> Iterator[None]:
    """Silences the library's bars and loading reports. What matters in them becomes an error of ours."""
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"):
        logging.set_verbosity(logging.CRITICAL)
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if has_bars:
                logging.enable_progress_bar()
