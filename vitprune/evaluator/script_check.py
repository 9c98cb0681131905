"""The check that a run's `predict.py` answers test images as the run did."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vitprune.core.deployment import Deployment
from vitprune.core.errors import VitpruneError, first_line
from vitprune.core.scratch import utf8_path
from vitprune.data.images import ImageSet
from vitprune.runtimes.base import Engine
from vitprune.store.script import script_for

CHECKED_IMAGES = 8
# Over the greatest output. A run on PyTorch may be in 16 bits, while the script runs the ONNX file.
TOLERANCE = 0.1


def check_script(file: Path, deployment: Deployment, measured: Engine, images: ImageSet) -> None:
    """Runs the script's own code from the image files to the outputs, and fails if those differ."""
    script: dict[str, Any] = {"__name__": "predict"}
    exec(script_for(file.name, deployment, None), script)
    errors, greatest = [], 0.0
    try:
        with utf8_path(file) as opened:
            model = script["open_model"](opened, deployment.threads)
        for index in range(min(CHECKED_IMAGES, len(images))):
            example, size = images.example(index), model.batch_size or 1
            if Path(example.name).is_file():
                batch = script["read_batch"](example.name, model, size)
            elif isinstance(image := example.read(), Image.Image):
                batch = script["as_batch"](image, model, size)
            else:
                # A Dataset's tensors were compared with the stored preprocessing at the start.
                return
            expected = measured(images[index][0][None]).cpu().numpy()[0]
            errors.append(np.abs(model.run(batch)[0] - expected).max())
            greatest = max(greatest, np.abs(expected).max())
    except SystemExit as error:
        raise VitpruneError(f"The run's predict.py fails: {first_line(error)}.") from error
    # A rounding error can change which tokens merge on a few images.
    if not np.median(errors) <= TOLERANCE * greatest:
        raise VitpruneError(
            f"The run's predict.py would not answer as {file.name} did in the test: their outputs differ by "
            f"{np.median(errors):.2g}, where the greatest is {greatest:.2g}. The run has no verdict."
        )
