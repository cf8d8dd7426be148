"""What the names and places of dimensions usually mean, for all that the graph does not say."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator, Sequence

from samefeed._models.graph import Graph, int_attribute, operand
from samefeed._models.names import words_of
from samefeed._models.signature import Dim, Dynamic, Input, Unnamed


class Role(enum.Enum):
    """What a dynamic dimension counts."""

    BATCH = enum.auto()
    STATE_ROWS = enum.auto()  # The batch axis of a recurrent state: [layers, batch, hidden].
    PAST = enum.auto()
    TOTAL = enum.auto()  # Past and present tokens together.
    SAMPLES = enum.auto()
    MELS = enum.auto()
    MEL_FRAMES = enum.auto()
    CHANNELS = enum.auto()
    DEPTH = enum.auto()
    PIXELS = enum.auto()
    TOKENS = enum.auto()
    FEW = enum.auto()


Roles = Iterator[tuple[Dynamic, Role]]

# Each pattern is searched for in a name's words, and the first that matches decides.
_ROLES = {
    r"\bbatch|^(b|bs|bsz)$": Role.BATCH,
    r"\bpast\b|\bcache (len|length|size)\b": Role.PAST,
    r"\bchannels?\b": Role.CHANNELS,
    r"\bmel (bins|bands)\b|\bmels\b": Role.MELS,
    r"\b(height|width)\b|\b[hw]$": Role.PIXELS,
    r"\b(seq|seqlen|sequence|len|length|tokens?|time|timesteps|frames)\b|^[lst]$": Role.TOKENS,
    r"\b(nodes|edges|points)\b": Role.TOKENS,
    r"\b(choices|beams|views|crops|cameras|layers|heads)\b": Role.FEW,
}
# Names that tf2onnx, Paddle2ONNX and PyTorch make up when the author gave none.
_GENERATED = re.compile(r"(unk__|.*DynamicDimension\.|.*_dynamic_axes_|.*_dim_?|[su])\d+")
_AUDIO = r"\b(audio|wav|wave|waveforms?|speech|pcm)$|^input values$"
_SPECTROGRAM = r"\b(mel|mels|logmel|spectrogram|fbank)\b|^input features$"
POSITIONS = r"\b(position|pos) ids?$|^(cache |input )?(positions?|pos)$"
SAMPLE_RATE = r"^(sr|fs)$|\bsampl(e|ing) (rate|freq\w*)$"
_BOUNDARIES = r"\b(cu|cum|cumulative) (\w+ )?(seq)?len(gth)?s?\b|\b(indptr|row (splits|ptr))$"
_STATE = r"\b(state|h|c|hx|cx|hn|cn|hidden|cell)\b(?! states)"


def role(dim: Dim) -> Role | None:
    """Return what a dimension counts, if its name tells."""
    if not isinstance(dim, str) or is_anonymous(dim):
        return None
    words = words_of(dim)
    found = next((each for pattern, each in _ROLES.items() if re.search(pattern, words)), None)
    return Role.TOTAL if found is Role.PAST and "+" in dim else found


def is_anonymous(dim: Dim) -> bool:
    """Tell whether a dimension is dynamic, with no name that a person chose."""
    return isinstance(dim, Unnamed) or (isinstance(dim, str) and bool(_GENERATED.fullmatch(dim)))


def is_called(source: Input, pattern: str) -> bool:
    return bool(re.search(pattern, words_of(source.name)))


def is_for_encoder(source: Input) -> bool:
    return is_called(source, r"\b(encoder|cross|memory)\b")


def roles_by_input_name(source: Input) -> Roles:
    """Yield what the axes of a cache, a state, a waveform or a spectrogram count."""
    dims, dynamic = source.dims or (), dict(source.dynamic_axes())
    if source.dtype.kind != "f" or not dynamic:
        return
    last = len(dims) - 1
    if len(dims) == 3 and list(dynamic) == [1] and is_called(source, _STATE):
        if role(dynamic[1]) is None:
            yield dynamic[1], Role.STATE_ROWS
    elif len(dims) >= 3 and is_called(source, r"\b(past|cache)\b"):
        if dims[0] == 2 and last == 4 and 1 in dynamic:  # Keys stacked on values.
            yield dynamic[1], Role.STATE_ROWS
        axis = last - 1 if last - 1 in dynamic else max(dynamic)
        if axis > 1 or (axis == 1 and last == 2):
            yield dynamic[axis], Role.TOKENS if is_for_encoder(source) else Role.PAST
    elif len(dims) == 3 and is_called(source, _SPECTROGRAM):
        inner = [dim for axis, dim in dynamic.items() if axis]
        time = [dim for dim in inner if role(dim) is Role.TOKENS] or inner[-1:]
        yield from ((dim, Role.MEL_FRAMES if dim in time else Role.MELS) for dim in inner)
    elif last in dynamic and is_called(source, _AUDIO) and (last < 2 or dims[1:-1] in [(1,), (2,)]):
        yield dynamic[last], Role.SAMPLES


def grown_dims(graph: Graph, inputs: Iterable[Input]) -> dict[str, Dynamic]:
    """Return the length of each cache: an input that the model appends to, and returns."""
    outputs = {value.name for value in graph.model.graph.output}
    found = {}
    for source in inputs:
        rank, dynamic = len(source.dims or ()), dict(source.dynamic_axes())
        for node, slot in graph.uses(source.name) if rank >= 3 and source.dtype.kind == "f" else ():
            if node.op_type == "Concat" and slot == 0 and outputs.intersection(node.output):
                axis = int_attribute(node, "axis", 1) % rank
                if 0 < axis in dynamic and graph.producer(node.input[-1]) is not None:
                    found[source.name] = dynamic[axis]
    return found


def holds_boundaries(graph: Graph, source: Input) -> bool:
    """Tell whether an input says where packed sequences start and end, as `cu_seqlens` does."""
    if source.dtype.kind not in "iu" or len(source.dims or ()) != 1:
        return False
    # Whatever its name, `x[1:] - x[:-1]` takes the lengths from it.
    copies = [source.name, *_results(graph, source.name, "Cast")]
    cuts = {cut for copy in copies for cut in _results(graph, copy, "Slice")}
    return is_called(source, _BOUNDARIES) or any(
        node.op_type == "Sub" and operand(node, 1 - slot) in cuts
        for cut in cuts
        for node, slot in graph.uses(cut)
    )


def _results(graph: Graph, tensor: str, operator: str) -> Iterator[str]:
    for node, slot in graph.uses(tensor):
        yield from node.output if node.op_type == operator and slot == 0 else ()


def roles_by_packing(graph: Graph, inputs: Sequence[Input]) -> Roles:
    """Beside the boundaries of a few sequences, a first axis counts their tokens."""
    firsts = [(each.dims[0], holds_boundaries(graph, each)) for each in inputs if each.dims]
    tokens = [dim for dim, is_boundaries in firsts if not is_boundaries]
    bounds = [dim for dim, _ in firsts if dim not in tokens]
    if bounds and tokens:
        yield from ((dim, Role.FEW) for dim in bounds if not isinstance(dim, int))
        yield from ((d, Role.TOKENS) for d in tokens if not isinstance(d, int) and not role(d))


def roles_by_place(source: Input) -> Roles:
    """Yield what the axes of an image, clip or volume count, from its declared shape alone."""
    dims = source.dims or ()
    roles = {}
    if len(dims) == 3 and dims[0] == 3:
        roles = {1: Role.PIXELS, 2: Role.PIXELS}
    elif len(dims) in (4, 5) and (channels := _channel_axis(dims)) is not None:
        spatial = [axis for axis in range(1, len(dims)) if axis != channels]
        roles = dict(zip(spatial[::-1], (Role.PIXELS, Role.PIXELS, Role.DEPTH), strict=False))
        roles[channels] = Role.CHANNELS
    return ((dim, roles[axis]) for axis, dim in source.dynamic_axes() if axis in roles)


def _channel_axis(dims: tuple[Dim, ...]) -> int | None:
    """Tell channels-first from channels-last."""
    last = len(dims) - 1
    for axis in (1, last, last - 2):
        if dims[axis] in (1, 3, 4) or role(dims[axis]) is Role.CHANNELS:
            return axis
    # Failing that, two dynamic axes side by side are a height and a width.
    dynamic = [not isinstance(dim, int) for dim in dims]
    if all(dynamic[-2:]):
        return 1
    return last if all(dynamic[-3:-1]) else None
