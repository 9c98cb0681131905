"""Small models in every form that users bring them, each with its library's own outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import timm
import torch
import torchvision
import transformers
from safetensors.torch import load_file, save_file
from timm.layers import freeze_batch_norm_2d
from torch import nn

from tests.helpers import FLAT, TINY_NAME, randomise, tiny_model
from tests.joint_models import tiny_resnet
from vitprune.core.config import JOINT_ENV

SIDE = 32
CLASSES = {"id2label": {0: "blue", 1: "green", 2: "red"}}
TOWER = {
    "image_size": SIDE,
    "patch_size": 8,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
BLOCKS = TOWER | {"intermediate_size": 50}
TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
SWIN = {"image_size": SIDE, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}
VIT = FLAT | {"img_size": SIDE, "patch_size": 8, "num_classes": 3}
FLAT_ARGUMENTS = {name: each for name, each in VIT.items() if name != "num_classes"}
JOINT = {"env": JOINT_ENV}

# Each class of transformers that takes depth, with a configuration.
TRANSFORMERS = {
    "vit": ("ViTForImageClassification", BLOCKS | CLASSES),
    "vit-odd": (
        "ViTForImageClassification",
        BLOCKS | {"qkv_bias": False, "hidden_act": "gelu_new", "layer_norm_eps": 0.1},
    ),
    "vit-backbone": ("ViTModel", BLOCKS),
    "deit": ("DeiTForImageClassification", BLOCKS | CLASSES),
    "deit-distilled": ("DeiTForImageClassificationWithTeacher", BLOCKS | CLASSES),
    "dinov2": ("Dinov2ForImageClassification", TOWER | CLASSES),
    "dinov2-backbone": ("Dinov2Model", TOWER | {"use_swiglu_ffn": True}),
    "dinov2-registers": ("Dinov2WithRegistersForImageClassification", TOWER | CLASSES),
    "dinov3": ("DINOv3ViTModel", BLOCKS | {"num_register_tokens": 2}),
    "dinov3-gated": ("DINOv3ViTModel", BLOCKS | {"use_gated_mlp": True, "hidden_act": "silu"}),
    "beit": ("BeitForImageClassification", BLOCKS | CLASSES | {"use_relative_position_bias": True}),
    "beit-shared": (
        "BeitForImageClassification",
        BLOCKS
        | {
            "use_shared_relative_position_bias": True,
            "use_absolute_position_embeddings": True,
            "use_mean_pooling": False,
        },
    ),
    "swin": ("SwinForImageClassification", SWIN | CLASSES),
    "clip": ("CLIPForImageClassification", {"vision_config": BLOCKS} | CLASSES),
    "clip-whole": ("CLIPModel", {"vision_config": BLOCKS, "text_config": TEXT, "projection_dim": 10}),
    "clip-projection": ("CLIPVisionModelWithProjection", BLOCKS | {"projection_dim": 10}),
    "siglip": ("SiglipForImageClassification", {"vision_config": BLOCKS} | CLASSES),
    "siglip-tower": ("SiglipVisionModel", BLOCKS),
}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
TRANSFORMERS_CNNS = {
    "resnet": (
        "ResNetForImageClassification",
        STAGES | CLASSES | {"embedding_size": 8, "layer_type": "basic"},
    ),
    "convnext": ("ConvNextForImageClassification", STAGES | CLASSES | {"num_stages": 2}),
    "mobilenet": ("MobileNetV1ForImageClassification", CLASSES | {"depth_multiplier": 0.03}),
    "efficientnet": (
        "EfficientNetForImageClassification",
        CLASSES
        | {
            "width_coefficient": 1.0,
            "depth_coefficient": 1.0,
            "hidden_dim": 1280,
            "in_channels": [32],
            "out_channels": [16],
        }
        | {"kernel_sizes": [3], "strides": [1], "num_block_repeats": [1], "expand_ratios": [2]},
    ),
}


@dataclass
class Source:
    """`model` and `options` are for `vitprune.compress`, and `dense` for `vitprune.load`."""

    model: object
    outputs: Callable
    options: dict = field(default_factory=dict)
    dense: nn.Module | None = None


class Wrapper(nn.Module):
    """It normalises, pools and projects in its own `forward`."""

    def __init__(self, backbone=None, outputs=3):
        super().__init__()
        self.backbone = backbone or timm.create_model(TINY_NAME, **VIT | {"num_classes": 0})
        self.hidden, self.out = nn.Linear(self.backbone.num_features, 12), nn.Linear(12, outputs)

    def forward(self, images):
        features = self.backbone.forward_features(2 * images - 0.1).flatten(1, -2)
        return 3 * self.out(self.hidden(features.amax(dim=1) + features[:, 0]).relu())


def of_transformers(name, **changes):
    class_name, settings = (TRANSFORMERS | TRANSFORMERS_CNNS)[name]
    kind = getattr(transformers, class_name)
    return randomise(kind(kind.config_class(**settings | changes)))


def transformers_outputs(model, images, **options):
    if isinstance(model, transformers.CLIPModel):
        return model.get_image_features(images, **options).pooler_output
    outputs = model(images, **options)
    if isinstance(model, transformers.ViTModel):
        return outputs.last_hidden_state[:, 0]
    return next(outputs[key] for key in ("logits", "image_embeds", "pooler_output") if key in outputs)


def transformers_folder(name, folder):
    model = of_transformers(name)
    model.save_pretrained(folder)
    options = JOINT | {"img_size": SIDE} if name in TRANSFORMERS_CNNS else {}
    if name.endswith("backbone") or name.startswith("dinov3"):
        options = {"task": "embeddings"}
    return Source(folder, partial(transformers_outputs, model), options)


def transformers_module(_):
    model = of_transformers("dinov2")
    return Source(model, partial(transformers_outputs, model))


def trainer_checkpoint(folder):
    model = of_transformers("vit")
    model.save_pretrained(folder / "checkpoint-9", max_shard_size="10kB")
    (folder / "checkpoint-9" / "optimizer.pt").write_bytes(b"never read")
    return Source(folder / "checkpoint-9", partial(transformers_outputs, model))


def transformers_state_dict(version, folder):
    """`save_pretrained` writes version 4's names. The base model has no head."""
    model = of_transformers("dinov2")
    model.save_pretrained(folder / "saved")
    weights = model.state_dict() if version == 5 else load_file(folder / "saved" / "model.safetensors")
    torch.save({"state_dict": {f"net.{name}": each for name, each in weights.items()}}, folder / "last.ckpt")
    transformers.Dinov2Model(transformers.Dinov2Config(**TOWER)).save_pretrained(folder / "base")
    return Source(folder / "base", partial(transformers_outputs, model), {"checkpoint": folder / "last.ckpt"})


def transformers_sequential_head(folder):
    model = of_transformers("vit")
    model.save_pretrained(folder)
    model.classifier = randomise(nn.Sequential(nn.Linear(24, 7), nn.Tanh(), nn.Linear(7, 3)))
    torch.save(model.state_dict(), folder / "mine.pt")
    options = {"checkpoint": folder / "mine.pt", "head_activation": "tanh"}
    return Source(folder, partial(transformers_outputs, model), options)


def lora(form, folder):
    import peft

    of_transformers("vit", id2label={0: "a", 1: "b"}).save_pretrained(folder / "base")
    base = transformers.ViTForImageClassification.from_pretrained(
        folder / "base", num_labels=3, ignore_mismatched_sizes=True
    )
    settings = peft.LoraConfig(
        r=2, target_modules=["q_proj"], modules_to_save=["classifier"], init_lora_weights=False
    )
    model = peft.get_peft_model(base, settings).eval()
    model.save_pretrained(folder / "adapter")
    outputs = partial(transformers_outputs, model)
    if form == "checkpoint":
        return Source(
            folder / "base", outputs, {"checkpoint": folder / "adapter" / "adapter_model.safetensors"}
        )
    return Source(model if form == "module" else folder / "adapter", outputs)


def timm_wrapper(stored, folder):
    config = transformers.TimmWrapperConfig(architecture=TINY_NAME, model_args=FLAT_ARGUMENTS, **CLASSES)
    model = randomise(transformers.TimmWrapperForImageClassification(config))
    model.save_pretrained(folder)
    return Source(folder if stored else model, partial(transformers_outputs, model))


def sequential_head(stored, folder):
    model = timm.create_model(TINY_NAME, **VIT)
    model.head = nn.Sequential(nn.Dropout(), nn.Linear(24, 7), nn.LayerNorm(7), nn.ReLU(), nn.Linear(7, 3))
    if not stored:
        return Source(randomise(model), model)
    save_file(randomise(model).state_dict(), folder / "mine.safetensors")
    return Source(
        TINY_NAME,
        model,
        {"checkpoint": folder / "mine.safetensors", "model_kwargs": VIT, "head_activation": "relu"},
    )


def in_memory(model, **options):
    return Source(randomise(model), model, options)


def custom(make, **options):
    model = randomise(make())
    return Source(model, model, options, dense=make())


def replaced_activation():
    model = timm.create_model(TINY_NAME, **VIT)
    model.blocks[0].mlp.act = nn.Tanh()
    return model


def torchvision_checkpoint(folder):
    model = torchvision.models.squeezenet1_1(num_classes=3).eval()
    torch.save(model.state_dict(), folder / "mine.pth")
    options = JOINT | {"checkpoint": folder / "mine.pth", "img_size": SIDE}
    return Source("torchvision:squeezenet1_1", model, options)


def torchvision_vit(_):
    model = torchvision.models.VisionTransformer(SIDE, 8, 2, 2, 24, 50)
    model.heads = nn.Sequential(nn.Dropout(), nn.Linear(24, 3))
    return in_memory(model)


def hybrid():
    sizes = {"img_size": SIDE, "patch_size": 2, "embed_dim": 24, "depth": 2, "num_heads": 2, "num_classes": 3}
    return timm.create_model("vit_tiny_r_s16_p8_224", **sizes)


SOURCES = {
    **{name: partial(transformers_folder, name) for name in TRANSFORMERS | TRANSFORMERS_CNNS},
    "module": transformers_module,
    "trainer-checkpoint": trainer_checkpoint,
    "state-dict-4": partial(transformers_state_dict, 4),
    "state-dict-5": partial(transformers_state_dict, 5),
    "state-dict-sequential": transformers_sequential_head,
    **{f"lora-{form}": partial(lora, form) for form in ("folder", "checkpoint", "module")},
    "timm-wrapper": partial(timm_wrapper, False),
    "timm-wrapper-folder": partial(timm_wrapper, True),
    "timm-sequential": partial(sequential_head, False),
    "timm-sequential-checkpoint": partial(sequential_head, True),
    "timm-hybrid": lambda _: in_memory(hybrid()),
    "timm-replaced-layer": lambda _: custom(replaced_activation),
    "timm-frozen-norms": lambda _: in_memory(freeze_batch_norm_2d(tiny_resnet()), **JOINT, img_size=SIDE),
    "wrapper": lambda _: custom(Wrapper),
    "wrapper-swin": lambda _: custom(lambda: Wrapper(tiny_model("swin", num_classes=0))),
    "torchvision-checkpoint": torchvision_checkpoint,
    "torchvision-vit": torchvision_vit,
}
