"""Each input's dtype and shape, from the model's metadata and the user's overrides."""

from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatch
from typing import NamedTuple

from samefeed._dtypes import DTYPES, Shape
from samefeed._errors import unknown_name
from samefeed.compat._polygraphy.snapshot import Dims, Entry, Metadata

Warn = Callable[[str], None]
_NO_ENTRY: Entry = (None, None, None)


class Input(NamedTuple):
    name: str
    dtype: str | None
    shape: Shape
    sizes: Shape | None = None  # a shape tensor's values
    host: bool = False  # it may be a shape tensor


def settle_inputs(model_metadata: Metadata, user_metadata: Metadata, warn: Warn) -> Iterator[Input]:
    model, user = dict(model_metadata), dict(user_metadata)
    overrides = _match(user, model, warn)
    for name, entry in model.items():
        override = overrides.get(name, _NO_ENTRY)
        dtype, dims, listed = override[0] or entry[0], entry[1], user.get(name, _NO_ENTRY)[1]
        whole = dtype in DTYPES and DTYPES[dtype].kind in "iu"
        sizes = _fixed(listed) or ()
        fits = bool(sizes) and dims == (len(sizes),)  # one number for each element
        if fits and sizes != dims and (whole or dtype is None):
            yield Input(name, dtype or "int64", (len(sizes),), sizes, host=True)
        else:
            shape = _shape(name, entry, override, warn)
            yield Input(name, dtype, shape, host=whole and (fits or shape == ()))


def _match(user: Mapping[str, Entry], model: Mapping[str, Entry], warn: Warn) -> dict[str, Entry]:
    """The last match wins. The name of an input, such as x[0], is not read as a pattern."""
    overrides = {}
    for key, entry in user.items():
        names = [key] if key in model else [name for name in model if fnmatch(name, key)]
        if not names:
            warn(f"input_metadata is not used: {unknown_name('input', key, model)}")
        overrides.update(dict.fromkeys(names, entry))
    return overrides


def _shape(name: str, entry: Entry, override: Entry, warn: Warn) -> Shape:
    _, dims, limit = entry if entry[1] is not None else override
    wanted = override[1]
    if dims is None:
        raise ValueError(f"input {name!r} has no shape; give it one in input_metadata")
    if wanted is not None and wanted != dims:
        if (shape := _fitted(wanted, dims)) is not None:
            return shape
        warn(
            f"input {name!r} has the shape {dims}, so {wanted} is ignored; give a fixed size for "
            "each axis, and keep those that the model fixes"
        )
    if (shape := _fixed(dims)) is not None:
        return shape
    if limit is None:
        limit = tuple(size if _is_fixed(size) else 1 for size in dims)
    if (shape := _fitted(limit, dims)) is None:
        raise ValueError(
            f"input {name!r} has the shape {dims}, which its min or max, {limit}, does not fit; "
            "correct that, or give a shape in input_metadata"
        )
    warn(
        f"input {name!r} has the dynamic shape {dims}, so it gets {shape}; choose another in "
        "input_metadata"
    )
    return shape


def _is_fixed(size: int | str | None) -> bool:
    return isinstance(size, int) and size >= 0


def _fixed(dims: Dims | None) -> Shape | None:
    """`dims`, if none is dynamic."""
    if dims is None or not all(map(_is_fixed, dims)):
        return None
    return tuple(size for size in dims if isinstance(size, int))


def _fitted(wanted: Dims, dims: Dims) -> Shape | None:
    """`wanted`, if it is a fixed shape that `dims` allows."""
    if len(wanted) != len(dims):
        return None
    agrees = all(size == own or not _is_fixed(own) for size, own in zip(wanted, dims, strict=True))
    return _fixed(wanted) if agrees else None
