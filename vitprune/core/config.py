"""What `config.json` holds: a run's settings, under the names of their flags."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from vitprune.core.card import TaskName
from vitprune.core.deployment import Deployment
from vitprune.core.errors import InputError
from vitprune.core.flags import check_ranges, flag, option
from vitprune.core.limits import MAX_SIDE
from vitprune.core.plan import IMPORTANCES, Importance, Plan
from vitprune.core.policy import POLICY
from vitprune.core.profile import EnvName
from vitprune.core.storage import coerce, read_json
from vitprune.core.target import Target

ENVIRONMENTS: tuple[EnvName, ...] = get_args(EnvName)
DEPTH_ENV, JOINT_ENV = ENVIRONMENTS
# Each of the bundled tables of measured plans is a task of its own.
TABLE_ENVS = {
    "ViTPruneCaltech-v0": "dinov2-caltech101",
    "ViTPruneDigits-v0": "small-vit-digits",
    "ViTPruneSteel-v0": "small-vit-steel",
}
DEFAULT_MODEL = "facebook/dinov2-small"
DEFAULT_SPEEDUP = 1.5
DEFAULT_EPOCHS, PAPER_EPOCHS = 3, 400
# A first try must end soon even on a slow machine.
DEMO_MINUTES = 8

Stage = Literal["profile", "search"]
Recipe = Literal["quick", "paper"]
MetricName = Literal["top1", "f1", "balanced-accuracy", "custom"]
METRIC_CHOICES = get_args(MetricName)[:-1]
HeadActivation = Literal["relu", "gelu", "silu", "tanh", "none"]
DType = Literal["float32", "bfloat16", "float16"]
Resize = Literal["crop", "squash", "pad"]
RelativeTo = Literal["given", "same", "best"]
ALL_LEVERS, AUTO = ("all",), "auto"
# The levers that are chosen before the search, and that all of its plans share.
SETTING_LEVERS = ("tokens", "resolution")
# The beginning of the name of a searcher that a caller in Python gives as an object.
OWN_SEARCHER = "your-"
PREPROCESSING = ("mean", "std", "crop_pct", "resize", "bgr", "white_level")
PRETRAINED = Path("pretrained")
# Fewer evaluations, since each is exported and timed.
JOINT_DEFAULTS: dict[str, Any] = {
    "runtime": "onnx",
    "levers": ("depth", "width", "bits"),
    "compare": ("greedy", "uniform"),
    "evaluations": 3,
}

OPTIMIZE_DEFAULTS: dict[str, Any] = {
    "env": JOINT_ENV,
    "levers": ALL_LEVERS,
    "runtime": AUTO,
    "max_drop": 1.0,
    "relative_to": "given",
    "batch_size": 1,
    "time_limit": 30.0,
}

# Greedy search takes a fraction of PPO's time, and leaves the rest to the finetuning.
OPTIMIZE_SEARCH: dict[str, Any] = {"algo": "greedy", "compare": (), "evaluations": 1}
# Each of these flags is for a searcher or a predictor that `optimize` would otherwise leave out.
RESEARCH_FLAGS = ("trained_agent", "from_scratch", "hyperparams", "n_timesteps", "sample_epochs")
# These say where a run is and how far it goes, so neither a resumed run nor a replay shares them.
PLACE_FLAGS = (
    "resume",
    "stop_after",
    "out",
    "log_folder",
    "tensorboard_log",
    "num_workers",
    "data_from_run",
    "replay",
)


@dataclass(frozen=True)
class Config:
    """A run's settings. Each `option` is a flag of `vitprune run`, in the order of its help.

    The `in_memory` fields record Python objects, and `data_from_run` is the way from the run's folder to
    `data`.
    """

    model: str | None = option(
        None, f"folder, Hub ID, timm name or torchvision:NAME (default: {DEFAULT_MODEL})"
    )
    checkpoint: Path | None = option(None, "weights for --model, as safetensors or a state dict", "FILE")
    model_kwargs: dict[str, Any] = option({}, "arguments for timm.create_model")
    img_size: int | None = option(None, "image side in pixels (default: the model's)", least=1)
    crop_pct: float | None = option(None, "centre crop (default: the model's)", "SHARE")
    resize: Resize | None = option(None, "how an image becomes a square (default: the model's way)")
    bgr: bool = option(False, "the model takes blue first, as OpenCV reads images")
    white_level: float | None = option(None, "white in 16-bit or float images, such as 4095")
    mean: tuple[float, ...] | None = option(None, "normalisation mean (default: the model's)")
    std: tuple[float, ...] | None = option(None, "normalisation deviation (default: the model's)")
    data: Path | None = option(
        None, "image folder, manifest, Parquet or shards (default: the digits)", "PATH"
    )
    use_ema: bool = option(False, "take the checkpoint's EMA weights")
    class_map: Path | None = option(None, "the model's class names, in the order of its outputs", "FILE")
    task: Literal["auto"] | TaskName = option("auto", "what the outputs are")
    new_head: bool = option(False, "fit a new head to the data's classes, in place of the model's")
    head_activation: HeadActivation | None = option(None, "the activation inside a checkpoint's head")
    skip_accuracy_check: bool = option(False, "go on though the dense model and the labels disagree")

    speedup: float | None = option(None, "least measured speed-up", "RATIO")
    max_drop: float | None = option(None, "greatest loss of accuracy; alone, asks for the fastest", "POINTS")
    max_class_drop: float | None = option(None, "greatest loss of any one class's recall", "POINTS")
    latency_ms: float | None = option(None, "greatest median latency of a batch", "T")
    relative_to: RelativeTo | None = option(
        None,
        "what --speedup is over: the model in eager PyTorch, the dense float model on the same runtime "
        "(default), or the best baseline",
    )
    baselines: bool = option(False, "also measure each conversion that needs no search")
    metric: MetricName = option("top1", "what the points are counted in", choices=METRIC_CHOICES)
    budget: int | None = option(None, "number of sites to remove", "K")
    max_size_mb: float | None = option(None, "greatest size of the model's file", "MB")
    plan: Path | None = option(None, "apply this plan, and skip the search", "FILE")
    latency_table: Path | None = option(None, "aim at the device where `vitprune latency` wrote this", "FILE")

    device: str = option("cpu", "where the model will run: cpu, cuda, cuda:N or mps")
    runtime: str = option("torch", "what runs the model when it is timed and tested")
    dtype: DType | None = option(None, "the float precision of the deployment")
    batch_size: int = option(8, "images in one timed call", least=1, short="-b")
    num_threads: int | None = option(None, "CPU threads (default: every core)", least=1)

    env: EnvName = option(DEPTH_ENV, "the environment")
    algo: str = option(
        "ppo",
        "the lead searcher: ppo, dqn, tpe, map, greedy, evo, cem, random, exact or module:Class",
        "NAME",
    )
    compare: tuple[str, ...] = option(("map", "tpe", "greedy"), "searchers beside it, or none")
    search_space: Literal["sites", "lattice"] = option("sites", "which sites go, or only how many")
    levers: tuple[str, ...] = option(("depth",), "all, or some of depth,tokens,resolution,bits,width")
    n_timesteps: int = option(100_000, "PPO's and DQN's steps", least=1, short="-n")
    n_trials: int = option(300, "the trials of tpe and random, and of each iteration of cem", least=1)
    evaluations: int = option(6, "real evaluations for each searcher", least=1)
    profile: Path | None = option(None, "search this profile.json, and measure no new one", "FILE")
    map_from: Path | None = option(None, "start from a related model's predictor, and sample none", "RUN")
    sample_epochs: float | None = option(
        None, "also sample MAP as published: N epochs at each step of its walks", least=0.001
    )
    trained_agent: Path | None = option(
        None, "use this run's PPO policy, or with pretrained the package's, and train none", "RUN", short="-i"
    )
    from_scratch: bool = option(False, "PPO starts from random weights, and not from the package's policy")
    hyperparams: dict[str, Any] = option({}, "arguments for Stable-Baselines3's PPO")
    storage: str | None = option(
        None, "share evaluations in this Optuna journal or PostgreSQL", "FILE|URL", is_secret=True
    )
    study_name: str | None = option(None, "the study that the workers share", "NAME")

    fewer_params: float | None = option(None, "least share of the parameters to remove", "PERCENT")
    importance: Importance = option(IMPORTANCES[0], "what picks the channels; obs in optimize")
    env_kwargs: dict[str, Any] = option({}, "reward=product gives HAD-MC's reward")

    student: str | None = option(
        None, "in optimize, distil into this pretrained model and prune that", "NAME"
    )
    fallback: bool = option(False, "in optimize, pass the images that the small model is unsure of to yours")
    recipe: Recipe = option("quick", f"paper finetunes on every image, augmented, for {PAPER_EPOCHS} epochs")
    epochs: float | None = option(
        None, "finetuning epochs (default: 3, or what --time-limit leaves)", least=0
    )
    unlabelled: Path | None = option(None, "further images to finetune on, which need no labels", "DIR")
    train_device: str | None = option(
        None, "where to score, repair and finetune (default: a CUDA GPU if there is one)", "DEVICE"
    )
    time_limit: float | None = option(None, "fit the whole run into this time", "MINUTES", least=0.01)
    seed: int = option(0, "the seed of every random choice", least=0)
    log_folder: Path = option(Path("runs"), "where run folders go", "DIR", short="-f")
    out: Path | None = option(None, "the folder to write (default: a new one in runs/)", "DIR")
    tensorboard_log: Path | None = option(
        None, "TensorBoard's folder (default: the run's)", "DIR", short="-tb"
    )
    num_workers: int | None = option(None, "processes that read images (default: up to 8 for a GPU)", least=0)
    stop_after: Stage | None = option(None, "end the run after this stage")
    resume: bool = option(False, "continue the run in --out, or start it")
    replay: Path | None = option(None, "repeat that run, with its settings, counts and timings", "RUN")

    optimize: bool = False
    in_memory_model: bool = False
    in_memory_data: bool = False
    in_memory_transform: bool = False
    data_from_run: Path | None = None

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> "Config":
        """The configuration with the defaults of the command and the environment that the flags name."""
        if replay := flags.get("replay"):
            stored = vars(read_json(replayed_file(Path(replay), "config.json"), cls))
            for name in ("device", "runtime", "dtype", "batch_size", "num_threads"):
                if flags.get(name, stored[name]) != stored[name]:
                    raise InputError(
                        f"--replay takes the timings of its run's {flag(name)}. Leave out one of them."
                    )
            # The objects of a run in Python have to be given again.
            own = (
                *PLACE_FLAGS,
                "storage",
                "study_name",
                *(name for name in stored if name.startswith("in_memory")),
            )
            flags = {name: each for name, each in stored.items() if name not in own} | dict(flags)
        if flags.get("optimize"):
            criterion = {"importance": "obs"} if flags.get("env", JOINT_ENV) == JOINT_ENV else {}
            counts_epochs = flags.get("recipe") == "paper" or flags.get("sample_epochs")
            limit = {"time_limit": None} if counts_epochs else {}
            search = {} if any(map(flags.get, RESEARCH_FLAGS)) else OPTIMIZE_SEARCH
            reference = {"relative_to": "same"} if flags.get("latency_table") else {}
            flags = OPTIMIZE_DEFAULTS | search | criterion | limit | reference | dict(flags)
        defaults = JOINT_DEFAULTS if flags.get("env") == JOINT_ENV else {}
        if defaults and flags.get("runtime") in ("torch", "compile"):
            defaults = defaults | {"levers": ("depth", "width")}
        return coerce(cls, defaults | dict(flags))

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.img_size and self.img_size > MAX_SIDE:
            raise InputError(f"--img-size may be {MAX_SIDE:,} at most, not {self.img_size:,}.")
        if self.seed >= 2**31:
            raise InputError(f"--seed must be below {2**31}.")
        if self.checkpoint and not self.model:
            raise InputError("--checkpoint holds only weights. Name their architecture with --model.")
        if self.use_ema and not self.checkpoint:
            raise InputError("--use-ema chooses among the weights of a --checkpoint. Name that file.")
        if self.in_memory_transform and (given := [each for each in PREPROCESSING if getattr(self, each)]):
            raise InputError(f"transform does all the preprocessing. Leave out {' and '.join(given)}.")
        if self.plan and (self.stop_after or self.profile):
            raise InputError("--plan skips the profile and the search. Leave out --profile and --stop-after.")
        if self.plan and (self.map_from or self.sample_epochs or self.trained_agent):
            raise InputError("--plan skips the search. Leave out --map-from, --sample-epochs and -i.")
        if self.trained_agent and "ppo" not in self.searchers:
            raise InputError("-i gives PPO its policy. Name ppo in --algo or --compare.")
        if self.from_scratch and (self.trained_agent or "ppo" not in self.searchers):
            raise InputError("--from-scratch is for a PPO that trains. Name ppo in --algo, and leave out -i.")
        if self.max_class_drop is not None and self.stop_after == "search":
            raise InputError("--max-class-drop is measured, and never predicted. Leave out --stop-after.")
        if self.unlabelled and self.recipe == "paper":
            raise InputError("--recipe paper trains on --data alone. Leave out --unlabelled.")
        if self.resume and not self.out:
            raise InputError("--resume continues the run in --out. Name that folder.")
        if self.metric != "top1" and self.target.wants_fastest:
            raise InputError(
                "--max-drop alone needs --metric top1. Add --speedup or another limit, or guard rare "
                "classes with --max-class-drop."
            )
        if self.measures_baselines and self.on_profile_alone:
            raise InputError(
                "Baselines need the model. With a profile alone, name a --runtime, and leave out "
                "--baselines and --relative-to."
            )
        if self.latency_table and self.relative_to == "given":
            raise InputError(
                "A --latency-table has no time for the model as given. Give --relative-to same or best."
            )
        self._check_scale()
        self._check_student_and_fallback()
        _ = self.target

    def check_search(self) -> None:
        """The checks of a run alone; `vitprune analyze` compares the two profiles."""
        if self.map_from and self.profile:
            raise InputError(
                "--map-from makes a new profile, and --profile takes one as it is. Give only one."
            )
        if self.on_profile_alone and (self.map_from or self.sample_epochs):
            raise InputError("--map-from and --sample-epochs measure a model. Give --model and --data.")
        if self.sample_epochs and self.time_limit:
            raise InputError("--sample-epochs cannot be fitted into --time-limit. Give only one.")
        if self.sample_epochs and "map" not in self.searchers and self.search_space != "lattice":
            raise InputError("--sample-epochs serves MAP alone. Name map in --algo or --compare.")

    def _check_student_and_fallback(self) -> None:
        if not (given := "--student" if self.student else "--fallback" if self.fallback else None):
            return
        if not self.optimize:
            raise InputError(f"{given} is a flag of vitprune optimize. Give it to that command.")
        refused = ["latency_table", "profile", "plan", "recipe"]
        if self.fallback:
            refused += ["metric", "budget", "fewer_params", "max_size_mb", "stop_after", "dtype"]
        for name in (each for each in refused if getattr(self, each) != getattr(Config, each)):
            raise InputError(
                f"{'--fallback' if self.fallback else given} cannot be used with {flag(name)}. Leave out one."
            )
        if self.fallback and self.batch_size > 1:
            raise InputError(
                "--fallback needs -b 1: a file cannot regroup a batch, so one unsure image would send all "
                "of it to the large model."
            )
        if self.fallback and (
            self.runtime in ("torch", "compile") or self.device != "cpu" or self.max_drop is None
        ):
            raise InputError(
                "--fallback makes one file for a CPU, and keeps a --max-drop. Give that limit, "
                "--runtime onnx, openvino or auto, and no --device."
            )

    def _check_scale(self) -> None:
        if (self.storage, self.study_name) != (None, None) and not (self.storage and self.study_name):
            raise InputError("--storage and --study-name name a shared study together. Give both.")
        if self.storage and (self.plan or self.on_profile_alone):
            raise InputError(
                "--storage shares a search's real evaluations. Give --model and --data, and no --plan."
            )
        if self.recipe == "paper" and self.time_limit:
            raise InputError(
                "--recipe paper follows its schedule to the end. Give --epochs, not --time-limit."
            )

    @property
    def on_profile_alone(self) -> bool:
        return bool((self.profile or self.own_agent) and self.stop_after and not self.names_inputs)

    @property
    def own_agent(self) -> Path | None:
        """The user's policy that `-i` names. Even under the name `pretrained`, it precedes the package's."""
        is_bundled = self.trained_agent == PRETRAINED and not (
            PRETRAINED.is_file() or (PRETRAINED / POLICY).is_file()
        )
        return None if is_bundled else self.trained_agent

    @property
    def target(self) -> Target:
        target = Target(
            self.speedup, self.max_drop, self.budget, self.max_size_mb, self.fewer_params, self.latency_ms
        )
        if self.max_class_drop is not None:
            # No model loses more overall than its worst class does, so this asks for the fastest.
            target = Target(max_drop=self.max_class_drop) if target == Target() else target
            target = replace(target, max_class_drop=self.max_class_drop)
        needs_one = not self.plan and self.env_kwargs.get("reward") != "product"
        target = Target(speedup=DEFAULT_SPEEDUP) if target == Target() and needs_one else target
        return (
            replace(target, relative_to=self.relative_to)
            if target.speedup and self.relative_to != "same"
            else target
        )

    def deployed_as(self, deployment: Deployment) -> "Config":
        return replace(
            self,
            device=deployment.device,
            runtime=deployment.runtime,
            dtype=deployment.dtype,
            batch_size=deployment.batch_size,
            num_threads=deployment.threads,
        )

    @property
    def measures_baselines(self) -> bool:
        return self.baselines or self.runtime == AUTO or self.relative_to is not None

    @property
    def bounds_loss(self) -> bool:
        """Whether a step must keep `--max-drop` at 90% confidence, and not only as measured."""
        return self.target.wants_fastest or self.fallback

    @property
    def may_quantize(self) -> bool:
        if self.plan:
            return read_json(self.plan, Plan).is_quantized
        return "bits" in self.levers or self.levers == ALL_LEVERS

    @property
    def names_inputs(self) -> bool:
        """Without a model or data of the user's, a run is the demonstration on the digits."""
        return bool(self.model or self.data or self.in_memory_model or self.in_memory_data)

    @property
    def lacks_data(self) -> bool:
        """Whether the run's images cannot be read again on this machine."""
        return self.in_memory_data or bool(self.data and not self.data.exists())

    @property
    def minutes_allowed(self) -> float:
        is_plain_demo = not (self.names_inputs or self.profile or self.epochs or self.sample_epochs)
        is_plain_demo = is_plain_demo and self.recipe == "quick" and not self.storage
        return self.time_limit or (DEMO_MINUTES if is_plain_demo else math.inf)

    @property
    def most_epochs(self) -> float:
        if self.epochs is not None:
            return self.epochs
        if self.recipe == "paper":
            return PAPER_EPOCHS
        return math.inf if self.time_limit else DEFAULT_EPOCHS

    @property
    def searchers(self) -> tuple[str, ...]:
        """The lead searcher, and then the others."""
        return tuple(dict.fromkeys((self.algo, *self.compare)))


def replayed_file(run: Path, name: str) -> Path:
    """Returns the path of a file that `--replay` needs from a run's folder."""
    if not (run / name).is_file():
        raise InputError(f"--replay {run} has no {name}. Give the folder of a run that has one.")
    return run / name
