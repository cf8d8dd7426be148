"""Builds an INT8 TensorRT engine from a float ONNX model and a file of real inputs.

    python examples/tensorrt_calibration.py model.onnx rows.h5 model.engine

The file's fields must have the names and dtypes of the model's inputs. By default this goes through
a Q/DQ model, which TensorRT 10 and 11 both take. With --cache it uses TensorRT 10's calibrator.
"""

import argparse
from pathlib import Path
from typing import Any

import tensorrt as trt

import samefeed as sf
from samefeed.calibration import tensorrt_calibrator

LOGGER = trt.Logger(trt.Logger.WARNING)


def input_feed(model: str, data: str, batch_size: int) -> sf.Feed:
    source = sf.open(data, fields=list(sf.inspect(model)))
    return sf.Feed(source, batch_size, last="wrap", device="cuda", to="dlpack")


def build(model: str, feed: sf.Feed, calibrator: Any = None) -> Any:
    """A serialized engine for the feed's shapes."""
    builder = trt.Builder(LOGGER)
    typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(typed if calibrator is None else 0)
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse_from_file(model):
        raise SystemExit(f"TensorRT cannot read {model}: {parser.get_error(0)}")

    profile = builder.create_optimization_profile()
    for name, tensor in feed[0].items():
        profile.set_shape(name, tensor.shape, tensor.shape, tensor.shape)
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    if calibrator is not None:
        config.set_flag(trt.BuilderFlag.INT8)
        config.int8_calibrator = calibrator
        config.set_calibration_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise SystemExit(f"TensorRT cannot build an engine for {model}; see its log above")
    return plan


def with_qdq(model: str, data: str, batch_size: int, output: str) -> Any:
    done = sf.calibrate(model, data, output, batch_size=batch_size)
    for name, error in done.errors.items():
        print(f"{name}: {error.relative:.2%} error on {done.rows_aside} rows held out")
    return build(output, input_feed(model, data, batch_size))


def with_calibrator(
    model: str, data: str, batch_size: int, cache: str, algorithm: str = "entropy"
) -> Any:
    feed = input_feed(model, data, batch_size)
    # TensorRT takes an error in the calibrator for the end of the data. The block raises it.
    with tensorrt_calibrator(feed, cache, algorithm) as calibrator:
        return build(model, feed, calibrator)


def main() -> None:
    parser = argparse.ArgumentParser(description="Build an INT8 TensorRT engine.")
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("engine", type=Path)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--cache", help="calibrate in TensorRT 10, and keep the scales here")
    args = parser.parse_args()
    if args.cache:
        plan = with_calibrator(args.model, args.data, args.batch_size, args.cache)
    else:
        output = str(args.engine.with_suffix(".int8.onnx"))
        plan = with_qdq(args.model, args.data, args.batch_size, output)
    args.engine.write_bytes(plan)


if __name__ == "__main__":
    main()
