"""`--preprocess`: brings uint8 pictures to the size, scale and layout that a model takes."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from samefeed._data_mapping import Fit, fit_data
from samefeed._data_mapping.image_processor import Resizing, image_processor
from samefeed._data_mapping.matching import RowShapes
from samefeed._device import CPU
from samefeed._dtypes import Array
from samefeed._errors import unknown_name
from samefeed._extras import require
from samefeed._formats.picture_decoding import decode_picture
from samefeed._formats.picture_listing import list_pictures
from samefeed._inputs import ModelInput, check_request
from samefeed._inputs.varying_sizes import split_varying
from samefeed._models import ModelLike, declared_inputs, describe
from samefeed._orders.schedule import Schedule
from samefeed._sources import Slot, Source, Spec, storage_of
from samefeed._sources.computed import Computed
from samefeed._sources.image_folder import open_pictures

_CHANNELS = (1, 3, 4)
_STREAMING_MEMORY = 64 << 20


def picture_inputs(inputs: Sequence[ModelInput]) -> list[ModelInput]:
    """Those that may take a batch of pictures."""
    return [
        each
        for each in inputs
        if each.dims is not None
        and len(each.dims) == 4
        and any(dim in _CHANNELS or not isinstance(dim, int) for dim in each.dims[1::2])
    ]


def picture_fields(rows: RowShapes) -> list[str]:
    """Those with channels last, one picture or a batch a row; or else grey ones, without any."""
    shapes = {name: row for name, row in rows.items() if row is not None}
    found = [name for name, row in shapes.items() if len(row) in (3, 4) and row[-1] in _CHANNELS]
    return found or [name for name, row in shapes.items() if len(row) == 2]


class Preprocessing:
    """For one model. `choices` are those of `fit_data`."""

    def __init__(
        self, model: ModelLike, name: str, fields: Mapping[str, str], choices: Mapping[str, Any]
    ) -> None:
        self._model, self._name, self._fields, self._choices = model, name, fields, choices
        self._processor, inputs = image_processor(name), declared_inputs(model)
        dims, values, shapes = (choices.get(key) for key in ("dims", "values", "shapes"))
        self._request = request = check_request(
            inputs, None, split_varying(dims)[0], values, shapes
        )
        found = [each for each in picture_inputs(inputs) if each.name not in request.values]
        found = [each for each in found if each.name in fields] or found
        if len(found) != 1:
            raise ValueError(
                "--preprocess needs one input of pictures, as NCHW or NHWC, but the model has "
                + ", ".join(f"{each.name!r} {each.declared_shape()}" for each in inputs)
                + "; choose with --field INPUT=NAME, where a folder's field is image" * bool(found)
            )
        self.input = input = found[0]
        is_raw = self._processor == image_processor("raw")
        if input.dtype.kind != "f" and not (is_raw and np.can_cast(np.uint8, input.dtype.numpy)):
            raise ValueError(
                f"input {input.name!r} is {input.dtype.name}, which cannot hold what --preprocess "
                f"{name} gives" + "; if it takes the pixels as they are, use raw" * (not is_raw)
            )
        given = (d if isinstance(d, int) else request.dims.get(str(d)) for d in input.dims or ())
        self._shape: tuple[Any, ...] = tuple(request.shapes.get(input.name, given))
        self._axis = self._channel_axis()

    def _usual_shape(self) -> tuple[int, ...]:
        """As without data: by the graph, and else by the dimensions' names."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `fit_data` gives those that still hold
            request = self._request
            found = describe(self._model, 1, request.dims, request.values, request.shapes)
        return found.shape(self.input.name)

    def _channel_axis(self) -> int:
        if not any(size in _CHANNELS for size in self._shape[1::2]):
            usual = self._usual_shape()
            known = (usual[a] if a % 2 and usual[a] in _CHANNELS else None for a in range(4))
            self._shape = tuple(own or new for own, new in zip(self._shape, known, strict=True))
        axes = [axis for axis in (1, 3) if self._shape[axis] in _CHANNELS]
        if len(axes) != 1:
            raise ValueError(
                f"--preprocess cannot tell which axis of input {self.input.name!r} "
                f"{self.input.declared_shape()} has the channels; give its shape with --shape"
            )
        return axes[0]

    def _sides(self, shape: Sequence[Any]) -> Sequence[Any]:
        return shape[2:] if self._axis == 1 else shape[1:3]

    def _resizing(self, own: Sequence[int]) -> Resizing:
        """`own` is the size to take where both the model and the processor leave it open."""
        sides = self._sides(self._shape)
        resizing = self._processor.resizing_to((sides[0] or own[0], sides[1] or own[1]))
        if any(side not in (None, made) for side, made in zip(sides, resizing.size, strict=True)):
            raise ValueError(
                f"--preprocess {self._name} makes pictures of {list(resizing.size)}, but input "
                f"{self.input.name!r} takes {[side or '?' for side in sides]}"
            )
        return resizing

    def field_among(self, rows: RowShapes) -> str:
        name = self._fields.get(self.input.name, self.input.name)
        if name in rows:
            return name
        if self.input.name in self._fields:
            raise unknown_name("field", name, list(rows))
        if len(found := picture_fields(rows) or list(rows)) != 1:
            raise ValueError(
                f"--preprocess needs one field of uint8 pictures, as NHWC, among {list(rows)}; "
                f"choose with --field {self.input.name}=NAME"
            )
        return found[0]

    @contextmanager
    def fit_folder(self, folder: Path, streaming: bool) -> Iterator[Fit]:
        sides = self._sides(self._shape)
        if None not in sides or self._processor.resizing is not None:
            resizing = self._resizing((1, 1))
        elif self._processor.crop_share < 1:
            resizing = self._resizing(self._sides(self._usual_shape()))
        else:
            own = decode_picture(folder / list_pictures(folder).names[0], lambda image: image).shape
            resizing = self._resizing(own) if any(sides) else Resizing((own[0], own[1]), None)
        memory = max(_STREAMING_MEMORY, 12 * resizing.size[0] * resizing.size[1])
        with open_pictures(folder, resizing.size, resizing, memory if streaming else None) as data:
            specs = storage_of(data).specs
            field = self.field_among({str(name): spec.shape for name, spec in specs.items()})
            yield self.fit(data, field, resizing)

    def fit(self, data: Source, field: str, done: Resizing | None = None) -> Fit:
        """`done` is what has brought the pictures to their size, if anything has."""
        storage, input = storage_of(data), self.input
        specs = {str(name): spec for name, spec in storage.specs.items()}
        spec = specs[field]
        if spec.dtype.name != "uint8" or not picture_fields({field: spec.shape}):
            raise ValueError(
                f"--preprocess takes uint8 pictures as NHWC, with 1, 3 or 4 channels, but field "
                f"{field!r} is {spec.dtype.name} {[len(data), *spec.shape]}"
            )
        *batch, height, width, stored = spec.shape if len(spec.shape) > 2 else (*spec.shape, 1)
        channels, processor = self._shape[self._axis], self._processor
        if stored != channels and 4 in (stored, channels):
            raise ValueError(
                f"field {field!r} has {stored} channels, but input {input.name!r} takes {channels}"
            )
        if (count := max(len(processor.mean), len(processor.std))) not in (1, channels):
            raise ValueError(
                f"--preprocess {self._name} is for {count} channels, but input {input.name!r} "
                f"takes {channels}"
            )
        resizing = self._resizing((height, width))
        if done or (processor.is_preset and resizing.size == (height, width)):
            resizing = Resizing((height, width), None)

        others = {
            name: key
            for key in storage.specs
            if (name := str(key)) != field
            and name in {self._fields.get(e.name, e.name) for e in declared_inputs(self._model)}
        }
        own = next(key for key in storage.specs if str(key) == field)
        read = {key: storage.specs[key] for key in (own, *others.values())}
        reader = storage.reader(read, Schedule(data).native, CPU)
        sample = (channels, *resizing.size) if self._axis == 1 else (*resizing.size, channels)

        def compute(numbers: Array) -> dict[str, Array]:
            """`Samples` asks for runs of rows."""
            rows = reader.arrays(Slot(int(numbers[0]), len(numbers)))
            pictures = rows[own].reshape(-1, height, width, stored)
            tensor = self._tensor(pictures, resizing).reshape(len(numbers), *batch, *sample)
            return {field: tensor} | {name: rows[key] for name, key in others.items()}

        made = {field: Spec((*batch, *sample), input.dtype)} | {n: specs[n] for n in others}
        fields = {**self._fields, input.name: field}
        source = Computed(made, compute, {}, origin=storage)[: len(data)]
        fit = fit_data(self._model, source, fields=fields, **self._choices)

        colour = {1: ["made grey"], 3: ["grey repeated"], 4: []}[channels] * (stored != channels)
        layout = "NCHW" if self._axis == 1 else "NHWC"
        steps = ", ".join([str(done or resizing), *colour, processor.scaling(), f"as {layout}"])
        return replace(
            fit,
            fitted=fit.fitted
            | {input.name: replace(fit.fitted[input.name], reason="preprocessed")},
            ignored=[name for name in specs if name not in made],
            preparation={"preprocess": self._name, "prepared": steps},
        )

    def _tensor(self, pictures: Array, resizing: Resizing) -> Array:
        """From NHWC."""
        channels, processor = self._shape[self._axis], self._processor
        if pictures.shape[1:3] != resizing.size or resizing.scaled is not None:
            pictures = np.stack([_resized(picture, resizing) for picture in pictures])
        if channels == 1 and pictures.shape[3] == 3:
            grey = (require("PIL.Image").fromarray(each).convert("L") for each in pictures)
            pictures = np.stack([np.asarray(each) for each in grey])[..., None]
        pictures = np.broadcast_to(pictures, (*pictures.shape[:3], channels))
        # One table of 256 values a channel, which is worked out in float64.
        levels = (np.arange(256)[:, None] * processor.scale - processor.mean) / processor.std
        tables = np.broadcast_to(levels, (256, channels)).T.astype(self.input.dtype.numpy)
        planes = [table[pictures[..., channel]] for channel, table in enumerate(tables)]
        return np.stack(planes, self._axis)


def _resized(picture: Array, resizing: Resizing) -> Array:
    """Channel by channel, since Pillow would take a fourth for alpha."""
    planes = map(require("PIL.Image").fromarray, np.moveaxis(picture, -1, 0))
    return np.stack([np.asarray(resizing(plane)) for plane in planes], -1)
