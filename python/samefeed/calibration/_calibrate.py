"""`calibrate`: from a float model and data to a Q/DQ model and its error."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from samefeed._data_mapping import Fit
from samefeed._data_mapping.files import DataPreparation
from samefeed._device import CPU, parse_device
from samefeed._dtypes import field_dtype
from samefeed._errors import warn
from samefeed._export.staging import check_not_an_input, same_file, scratch_folder, staged_file
from samefeed._extras import require
from samefeed._feed import Feed, pipeline_of
from samefeed._fields import Values
from samefeed._onnx.loading import load
from samefeed._onnx.transforms import opset_of
from samefeed._pickling import public
from samefeed._runtimes.base import LoadError
from samefeed._runtimes.ort_session import TENSORRT
from samefeed._text import user_path
from samefeed.calibration._accuracy import OutputError, measure_errors
from samefeed.calibration._arithmetic import multiply_adds
from samefeed.calibration._budget import choose_layers
from samefeed.calibration._data import fitted, is_random, is_table
from samefeed.calibration._float16 import to_float16
from samefeed.calibration._layers import ALWAYS_ZERO, OVER_BUDGET, FloatLayer, Layer, find_layers
from samefeed.calibration._outputs import output_roles
from samefeed.calibration._padding import token_masks
from samefeed.calibration._prepare import baseline, prepare
from samefeed.calibration._quantizer import Quantizer
from samefeed.calibration._report import Calibration, warnings_of
from samefeed.calibration._rows import RowReader, RowSplit, StageProgress
from samefeed.calibration._settings import CalibrationSettings
from samefeed.calibration._speed import Speed, time_models
from samefeed.calibration._weight_store import WeightStore

if TYPE_CHECKING:
    from onnx import ModelProto

_OLDEST_OPSET_RUN = 7  # by ONNX Runtime
_MAX_SEEN_SHARE = 0.05  # real data repeats a few rows by itself
_COUNTED_BATCHES = 8  # for the multiply-adds


class GivenData(NamedTuple):
    """`fitting` reads `rows`, which are None if they are generated."""

    rows: Any
    fitting: AbstractContextManager[Fit]


@public
def calibrate(
    model: Any,
    data: Any,
    output: str | os.PathLike[str],
    method: str = "minmax",
    *,
    percentile: float | None = None,
    exclude: Iterable[str] = (),
    batch_size: int | None = None,
    steps: int | None = None,
    fields: Mapping[str, str | int | Iterable[str | int]] | None = None,
    preprocess: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    dims: Mapping[str, int] | None = None,
    values: Mapping[str, Values] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    seed: int = 0,
    force: bool = False,
    target: str = "tensorrt",
    max_error: float | None = None,
    float_dtype: str | None = None,
    smoothing: bool = True,
    eval: Any = None,
    device: Any = "cpu",
) -> Calibration:
    """Write an INT8 Q/DQ model, and measure its error on rows that are held out, and its speed.

    Args:
        model: A path, the bytes of a file or a `ModelProto`, in float32 or float16.
        data: A path or a list of paths that `open` reads, a source, a mapping of arrays, a feed,
            or an iterable of batches. It is fitted to the model's inputs.
        output: The file to create. It appears whole or not at all.
        method: "minmax" keeps every value that it saw; "entropy" and "percentile" clip rare ones.
        percentile: For that method, the share of values to keep. The default is 99.99.
        exclude: Names of nodes to leave in float, or patterns such as "/head/*".
        batch_size: The samples in one run of the model; 1, unless the model fixes it.
        steps: The most batches to use: a feed's or an iterable's first, or else spread evenly.
        fields: The field or position that feeds an input, if their names differ; or a table's
            columns to join, as a list, a range "first..last" or a pattern such as "pixel*".
        preprocess: For a folder of pictures, or uint8 NHWC arrays: "imagenet", "unit", "raw", or
            the path of a `preprocessor_config.json`.
        tokenizer: For a .txt file or a column of text: a `tokenizer.json`, or a name on the Hub.
        dims: As for `inspect`, and so are `values` and `shapes`.
        seed: Picks the rows to hold out, and the values of inputs that the data lacks.
        force: Replace `output` if it exists. The model and the data are never replaced.
        target: "tensorrt", or "cpu" for the form that ONNX Runtime's CPU kernels fuse.
        max_error: Leave layers in float until every output's `error` is within this share. If
            that cannot be done, it raises ValueError and writes nothing.
        float_dtype: "float16" for all that is not INT8, except where the values overflow it.
        smoothing: Move outliers into the weights and correct biases, where that lowers the error.
        eval: Rows to measure on, in any form that `data` takes. None of `data` is then held out.
        device: Where the float model runs while its ranges are collected: "cpu" or "cuda".

    Returns:
        An object with `rows`, `rows_aside`, `layers`, `errors`, `float_layers`, `int8_share` and
        `speed`, among others; see docs/calibration.md.

    Example:
        >>> done = sf.calibrate("model.onnx", "rows.h5", "int8.onnx", method="entropy")
        >>> done.errors["logits"].relative < 0.05
        True
    """
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    if fields is not None and not isinstance(fields, Mapping):
        raise TypeError(f"fields must map inputs to the data's fields, not be {fields!r:.80}")
    settings = CalibrationSettings(
        *(method, percentile, patterns, steps, seed, force),
        *(target, max_error, float_dtype, smoothing, parse_device(device)),
    )
    choices: dict[str, Any] = {"dims": dims, "values": values, "shapes": shapes}
    choices["batch_size"] = batch_size
    preparation = DataPreparation.of(preprocess, tokenizer)

    def given(rows: Any, steps: int | None) -> GivenData:
        return GivenData(rows, fitted(model, rows, steps, fields or {}, preparation, **choices))

    check_not_an_input(user_path(output), data=[preprocess, tokenizer])
    if not is_table(model, data):  # `fitted` cuts the batches to `steps`
        settings = replace(settings, steps=None)
    if isinstance(eval, Feed) and pipeline_of(eval).schedule.length is None:
        raise ValueError("eval= is an endless feed; give it an end, with the feed's own `steps`")
    others = None if eval is None else given(eval, None)
    return quantize(model, given(data, steps), others, user_path(output), settings)[0]


def quantize(
    source: Any,
    data: GivenData,
    others: GivenData | None,
    output: str,
    settings: CalibrationSettings,
    progress: StageProgress = lambda label, total: nullcontext(lambda: None),
) -> tuple[Calibration, Fit]:
    """The data is read only once the model and the output are known to be good."""
    if not output:
        raise ValueError("the output's path is empty")
    masks = token_masks(load(source).inputs)  # refuses a bad model in the words of `inspect`
    given = [data] if others is None else [data, others]
    if others is not None and _are_same(data.rows, others.rows):
        raise ValueError("--eval (eval= in Python) is the calibration data; give other rows")
    if settings.max_error is not None and is_random(data.rows):
        raise ValueError("--max-error needs real --data: the error on random inputs means nothing")
    if others is not None and is_random(others.rows) and not is_random(data.rows):
        raise ValueError("eval= needs real rows: the error on random inputs means nothing")
    settings.device.check()
    with ExitStack() as stack:

        def staged(path: str) -> Any:
            for each in given:
                check_not_an_input(path, source, each.rows)
            return stack.enter_context(staged_file(path, settings.force))

        store = WeightStore(stack.enter_context(scratch_folder("samefeed-")))
        original, place = store.load(source), staged(output)
        job = _CalibrationJob(original, settings, store)
        trial = store.session(job.runnable, "the model")  # refuses it before the data is read
        fits = [stack.enter_context(each.fitting) for each in given]
        for fit in fits:
            _warn_of_raw_pixels(fit)
            for note in fit.unasked_joins():
                warn(note)
        _check_same_columns(fits[0], fits[-1])
        rows, *measured = (
            RowReader(f, settings.seed, masks, trial.accepts, progress) for f in fits
        )
        del trial
        split = RowSplit(rows, next(iter(measured), None), settings.steps, settings.seed)
        _check_rows_aside(split, settings)
        model, done = job.run(split)

        # Before the file appears, since the caller may have made warnings errors.
        is_real = not is_random(data.rows)
        for message in warnings_of(done, settings.max_error is not None, is_real):
            warn(message)
        if store.fits_one_file(model):
            store.save(model, place)
        else:
            beside = f"{os.path.realpath(output)}.data"
            store.save_external(model, place, staged(beside), os.path.basename(beside))
    return done, fits[0]


class _CalibrationJob:
    def __init__(
        self, original: ModelProto, settings: CalibrationSettings, store: WeightStore
    ) -> None:
        self._settings, self._store = settings, store
        self._for_cpu = settings.target == "cpu"
        self._model = prepare(original, store, self._for_cpu, settings.float_dtype == "float16")
        self._layers, self._floats = find_layers(self._model, settings.exclude, self._for_cpu)
        self._roles = output_roles(self._model)
        can_run = opset_of(original) >= _OLDEST_OPSET_RUN
        self.runnable = baseline(original) if can_run else self._model

    def run(self, rows: RowSplit) -> tuple[ModelProto, Calibration]:
        settings, store = self._settings, self._store
        quantizer = Quantizer(self._model, self._layers, rows, settings, store)
        counted = {layer.output for layer in self._layers} | {each.output for each in self._floats}
        batches = islice(rows.for_tuning(), _COUNTED_BATCHES)
        work = multiply_adds(self._model, counted, batches, store, settings.device)
        layers, sensitivity = quantizer.layers, dict[Layer, float]()
        if settings.max_error is not None:
            layers, sensitivity = choose_layers(
                quantizer, self.runnable, work, settings.max_error, self._roles, rows, store
            )
        with rows.progress("Quantizing", len(layers)) as advance:
            model = quantizer.quantized(layers, advance)
        float32_nodes: list[str] = []
        if settings.float_dtype is not None:
            every = (batch for batch, _ in rows.for_calibration("Finding what overflows float16"))
            model, float32_nodes = to_float16(model, every, store, settings.device, self._for_cpu)
        errors, speed = self._measure(model, rows)

        floats = self._floats + [
            FloatLayer(each.name, each.output, OVER_BUDGET if each in sensitivity else ALWAYS_ZERO)
            for each in self._layers
            if each not in layers
        ]
        smoothing, biases = quantizer.tuning
        return model, Calibration(
            rows=rows.calibrated,
            rows_aside=rows.aside,
            layers=[layer.name for layer in layers],
            errors=errors,
            target=settings.target,
            float_layers=[layer.name for layer in floats],
            float_reasons={layer.name: layer.reason for layer in floats},
            int8_share=sum(work[layer.output] for layer in layers) / max(work.total(), 1),
            smoothed={
                layer.name: smoothing[layer.activation].strength
                for layer in layers
                if layer.activation in smoothing
            },
            bias_corrected=[layer.name for layer in layers if layer.output in biases],
            sensitivity={layer.name: error for layer, error in sensitivity.items()},
            float32_nodes=float32_nodes,
            speed=speed,
        )

    def _measure(self, model: ModelProto, rows: RowSplit) -> tuple[dict[str, OutputError], Speed]:
        store, settings = self._store, self._settings
        exact = store.session(self.runnable, "the model")
        unfused = store.session(model, "the quantized model", fusion="float")
        try:
            fused = store.session(model, "the quantized model")
        except ValueError as error:  # its optimizer trips over int8 with fixed shapes from opset 21
            fused = unfused
            warn(
                "a default CPU session cannot load the result, so the figures for this CPU are "
                f"those with session.disable_quant_qdq set to 1: {error}"
            )
        batches = rows.for_validation("Measuring the error")
        errors = measure_errors(exact, unfused, fused, self._roles, batches)
        # The CPU's form has to keep the budget in the kernels that will run it, too.
        judged = {
            name: max(each.error, each.error_on_this_cpu) if self._for_cpu else each.error
            for name, each in errors.items()
        }
        worst = max(judged, key=judged.__getitem__)
        if settings.max_error is not None and judged[worst] > settings.max_error:
            raise ValueError(
                f"the error of {settings.max_error:.3g} was not met, so nothing was written: the "
                f"layers that met it on the calibration rows put output {worst!r} off by "
                f"{judged[worst]:.3g} on {errors[worst].rows} others; calibrate on more "
                "rows, or on rows more like those"
            )

        sessions, provider = (exact, fused), "cpu"
        has_tensorrt = TENSORRT in require("onnxruntime").get_available_providers()
        if not self._for_cpu and settings.device != CPU and has_tensorrt:
            place = {"device": settings.device, "tensorrt": True}
            try:
                before = store.session(self.runnable, "the model", **place)
                sessions = before, store.session(model, "the quantized model", **place)
                provider = "tensorrt"
            except LoadError as error:
                warn(f"TensorRT could not be timed: {error}")
        batch = rows.for_timing()
        return errors, time_models(sessions, list(errors), batch, provider, settings.target)


def _check_rows_aside(split: RowSplit, settings: CalibrationSettings) -> None:
    if settings.max_error is not None and not split.aside:
        raise ValueError(
            "--max-error (max_error= in Python) is checked on rows that calibration never saw, and "
            "there is too little data to hold any out; give more, or --eval"
        )
    if split.seen_share > _MAX_SEEN_SHARE:
        warn(
            f"{split.seen_share:.0%} of the rows of --eval (eval= in Python) are in the "
            "calibration data too, so the errors may look smaller than they are"
        )


def _are_same(one: Any, other: Any) -> bool:
    if isinstance(one, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return same_file(user_path(one), user_path(other)) or os.fspath(one) == os.fspath(other)
    return one is other


def _check_same_columns(data: Fit, measured: Fit) -> None:
    """A range or a pattern follows each file's own order."""
    for name in data.fitted.keys() & measured.fitted.keys():
        ours, theirs = data.fitted[name].columns, measured.fitted[name].columns
        if ours != theirs and not set(ours).isdisjoint(theirs):
            raise ValueError(
                f"input {name!r} would take other columns from --eval (eval= in Python) than from "
                f"the calibration data, or in another order; list them, as in --field {name}=A,B,C"
            )


def _warn_of_raw_pixels(fit: Fit) -> None:
    """The reported error cannot show it, since the float model gets the same wrong values."""
    for name, each in fit.fitted.items():
        dtype = field_dtype(fit.description.fields[name].dtype)
        if each.stored.name == "uint8" and dtype.kind == "f":
            warn(
                f"field {each.field!r} is uint8, and goes to {dtype.name} input {name!r} "
                "unscaled; if the model takes normalized pixels, calibrate on those, or give "
                "--preprocess (preprocess= in Python)"
            )
