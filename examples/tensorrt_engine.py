"""Feeds a TensorRT engine through `set_tensor_address`, with no copy and no wait between steps.

    python examples/tensorrt_engine.py model.onnx

It needs TensorRT 10 or later, and torch for the stream and the outputs. The model's inputs must
be ordinary tensors, not shape tensors, and its outputs' shapes must follow from theirs.
"""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorrt as trt
import torch

import samefeed as sf

LOGGER = trt.Logger(trt.Logger.WARNING)


def build_plan(model: str, inputs: Mapping[str, torch.Tensor]) -> Any:
    """A serialized engine for inputs of exactly these shapes."""
    builder = trt.Builder(LOGGER)
    network = builder.create_network()
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse_from_file(model):
        raise SystemExit(f"TensorRT cannot read {model}: {parser.get_error(0)}")

    profile = builder.create_optimization_profile()
    for name, tensor in inputs.items():
        shape = tuple(tensor.shape)
        profile.set_shape(name, shape, shape, shape)
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise SystemExit(f"TensorRT cannot build an engine for {model}; see its log above")
    return plan


def bind_outputs(engine: Any, context: Any) -> dict[str, torch.Tensor]:
    outputs = {}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT:
            dtype = getattr(torch, np.dtype(trt.nptype(engine.get_tensor_dtype(name))).name)
            shape = tuple(context.get_tensor_shape(name))
            outputs[name] = torch.empty(shape, dtype=dtype, device="cuda")
            context.set_tensor_address(name, outputs[name].data_ptr())
    return outputs


def run(model: str, batch_size: int, steps: int) -> dict[str, torch.Tensor]:
    """Returns the outputs of the last step."""
    feed = sf.Feed.for_model(model, batch_size, steps=steps, device="cuda", to="torch")
    first = feed[0]
    runtime = trt.Runtime(LOGGER)
    engine = runtime.deserialize_cuda_engine(build_plan(model, first))
    context = engine.create_execution_context()
    for name, tensor in first.items():
        context.set_input_shape(name, tuple(tensor.shape))

    # On one stream, the engine runs after the fill, and a batch's memory is reused after that.
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        outputs = bind_outputs(engine, context)
        for batch in feed:
            for name, tensor in batch.items():
                context.set_tensor_address(name, tensor.data_ptr())
            if not context.execute_async_v3(stream.cuda_stream):
                raise SystemExit("TensorRT could not run the engine; see its log above")
    stream.synchronize()
    return outputs


def main() -> None:
    parser = argparse.ArgumentParser(description="Run an ONNX model in TensorRT on random inputs.")
    parser.add_argument("model")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    for name, tensor in run(args.model, args.batch_size, args.steps).items():
        print(f"{name}: shape {tuple(tensor.shape)}, mean {tensor.double().mean().item():.6f}")


if __name__ == "__main__":
    main()
