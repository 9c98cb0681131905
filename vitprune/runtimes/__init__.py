"""The runtimes that a model is deployed with. The registry is lazy, so that `--help` imports no torch."""

import os

# Set before any module of this package imports onnxruntime.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

RUNTIMES = {
    "torch": "vitprune.runtimes.eager:TorchRuntime",
    "onnx": "vitprune.runtimes.onnx:OnnxRuntime",
    "openvino": "vitprune.runtimes.openvino:OpenVinoRuntime",
    "compile": "vitprune.runtimes.compiled:CompiledRuntime",
}
