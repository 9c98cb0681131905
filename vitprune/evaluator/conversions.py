"""The conversions that a user gets for free: to each runtime, to 16 bits and to int8."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from vitprune.core.config import AUTO, Config
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.progress import Progress
from vitprune.runtimes import RUNTIMES
from vitprune.runtimes.base import Engine, Runtime, runtime_for
from vitprune.workload import Workload

GIVEN = "given"
CALIBRATION_IMAGES = 64


@dataclass(frozen=True)
class Conversion:
    """The dense model on a runtime. A plain one is quantized with the defaults of the runtime's tool."""

    name: str
    runtime: Runtime
    is_int8: bool = False
    is_plain: bool = False

    @property
    def precision(self) -> str:
        return "int8" if self.is_int8 else self.runtime.deployment.dtype or "float32"

    def build(self, workload: Workload) -> tuple[Engine, Plan]:
        """The engine, and the plan that states its precisions."""
        engine = workload.float_engine(workload.dense, Plan(), self.runtime)
        if not self.is_int8:
            return engine, Plan()
        plan = workload.int8_plan(engine)
        calibration = partial(workload.batch, CALIBRATION_IMAGES)
        return (self.is_plain and engine.plain_int8(calibration)) or engine.quantize(plan, calibration), plan


def conversions(config: Config, own: Runtime, progress: Progress) -> list[Conversion]:
    """The model as given, and then the others. `optimize` keeps to a runtime that the user names."""
    deployment = own.deployment
    found = [Conversion(GIVEN, runtime_for(replace(deployment, runtime="torch", dtype=None)))]
    for name in [config.runtime] if config.optimize and config.runtime != AUTO else RUNTIMES:
        try:
            runtime = runtime_for(replace(deployment, runtime=name))
        except InputError as error:
            progress.note(f"The baselines leave out {name}. {error}")
            continue
        is_own = name == config.runtime and not config.optimize
        offered = conversions_on(runtime, config.dtype is None, is_own)
        found += [each for each in offered if each.name != "torch-float32"]
    if config.optimize:
        # Where an int8 model keeps the limits, the runtimes without int8 need not be built.
        found[1:] = sorted(found[1:], key=lambda each: not each.runtime.linear_precisions)
    return found


def conversions_on(runtime: Runtime, may_halve: bool = False, is_own: bool = True) -> Iterator[Conversion]:
    """Yields a runtime's conversions, the float one first.

    A runtime that builds slowly gets only its 16-bit form, unless the run is deployed in the other.
    """
    runtime = runtime_for(runtime.deployment)
    name, forms = runtime.deployment.runtime, [runtime]
    if may_halve and (dtype := runtime.half_precision):
        half = runtime_for(replace(runtime.deployment, dtype=dtype))
        forms = [half] if runtime.builds_slowly and not is_own else [runtime, half]
    for form in forms:
        yield Conversion(f"{name}-{form.deployment.dtype or 'float32'}", form.tuned())
    if "int8" in forms[-1].linear_precisions:
        yield Conversion(f"{name}-int8", forms[-1], is_int8=True, is_plain=True)
        yield Conversion(f"{name}-int8-tuned", forms[-1].tuned(), is_int8=True)
