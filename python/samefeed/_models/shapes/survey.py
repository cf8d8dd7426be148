"""Finds which dynamic dimensions must be equal, and what each counts.

Each gets a prime of its own for a size, and the graph is walked once. Where an operator needs two
primes to be equal, their dimensions are tied. Where a prime reaches a convolution's spatial axis
or an LSTM's batch axis, that tells its role.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from samefeed._models import conventions
from samefeed._models.conventions import Role, Roles
from samefeed._models.flow import Step, walk
from samefeed._models.graph import Graph
from samefeed._models.signature import Dynamic, Input

_FIRST_PRIME = 5003
_PADDING = 512  # A size this little above a prime is taken for that dimension, padded.
_RECURRENT = ("GRU", "LSTM", "RNN")
_CONVOLUTIONS = ("Conv", "ConvInteger", "ConvTranspose", "FusedConv", "QLinearConv")
_AUDIO_KERNEL = 8  # A filter bank is at least this wide, and a convolution over features is not.


@dataclass(frozen=True)
class Survey:
    """The dynamic dimensions of a model's inputs.

    Attributes:
        leaders: For each dimension, the one that stands for all that are tied to it.
        roles: What each leader counts, where anything tells.
    """

    inputs: Sequence[Input]
    leaders: dict[Dynamic, Dynamic]
    roles: dict[Dynamic, Role]

    def role(self, dim: Dynamic | int) -> Role | None:
        return None if isinstance(dim, int) else self.roles.get(self.leaders[dim])

    def with_role(self, role: Role) -> list[Dynamic]:
        return [dim for dim, its_role in self.roles.items() if its_role is role]


def survey(graph: Graph, inputs: Sequence[Input]) -> Survey:
    dims = list(dict.fromkeys(dim for source in inputs for _, dim in source.dynamic_axes()))
    probe = _Probe(graph, inputs, dims)
    named = [(dim, role) for dim in dims if (role := conventions.role(dim))]
    by_input = [found for source in inputs for found in conventions.roles_by_input_name(source)]
    by_place = [found for source in inputs for found in conventions.roles_by_place(source)]
    # Authors call every long axis a sequence, so the narrower roles go before that name.
    narrower = (Role.SAMPLES, Role.DEPTH)
    packing = list(conventions.roles_by_packing(graph, inputs))
    evidence = [
        *(found for found in packing if found[1] is Role.FEW),
        *(found for found in named if found[1] is Role.BATCH),
        *by_input,
        *(found for found in probe.roles if found[1] in narrower),
        *(found for found in by_place if found[1] is Role.DEPTH),
        *named,
        *((dim, Role.PAST) for dim in conventions.grown_dims(graph, inputs).values()),
        *probe.roles,
        *by_place,
        *packing,
    ]
    leaders = _leaders(dims, probe.ties)
    roles: dict[Dynamic, Role] = {}
    for dim, role in evidence:
        roles.setdefault(leaders[dim], role)

    # The layers of a cache grow together, whether or not the graph compares them.
    pasts = [dim for dim in dims if roles.get(leaders[dim]) is Role.PAST]
    unnamed = [dim for dim in pasts if conventions.is_anonymous(dim)]
    leaders = _leaders(dims, [*probe.ties, *itertools.pairwise(unnamed)])
    roles = {dim: roles[dim] for dim in dims if leaders[dim] == dim and dim in roles}
    if pasts:
        roles |= {leaders[dim]: Role.TOTAL for dim in _mask_lengths(inputs, leaders)}
    return Survey(inputs, leaders, roles)


def _leaders(dims: list[Dynamic], ties: list[tuple[Dynamic, Dynamic]]) -> dict[Dynamic, Dynamic]:
    groups = {dim: [dim] for dim in dims}
    for one, other in ties:
        if groups[one] is not groups[other]:
            groups[one].extend(joining := groups[other])
            groups.update(dict.fromkeys(joining, groups[one]))
    firsts: dict[int, Dynamic] = {}
    return {dim: firsts.setdefault(id(groups[dim]), dim) for dim in dims}


def _mask_lengths(inputs: Sequence[Input], leaders: dict[Dynamic, Dynamic]) -> Iterator[Dynamic]:
    """Yield the last dimension of a decoder's masks, unless it sizes something else too."""
    lengths, others = [], set()
    for source in inputs:
        is_mask = conventions.is_called(source, r"\bmask$")
        for axis, dim in source.dynamic_axes():
            is_last = 0 < axis == len(source.dims or ()) - 1
            if is_mask and is_last and not conventions.is_for_encoder(source):
                lengths.append(dim)
            else:
                others.add(leaders[dim])
    return (dim for dim in lengths if leaders[dim] not in others)


class _Probe:
    def __init__(self, graph: Graph, inputs: Sequence[Input], dims: list[Dynamic]) -> None:
        self.ties: list[tuple[Dynamic, Dynamic]] = []
        self.roles: list[tuple[Dynamic, Role]] = []
        primes = dict(zip(dims, _primes(), strict=False))
        self._dims: dict[int | None, Dynamic] = {prime: dim for dim, prime in primes.items()}
        shapes = {
            source.name: tuple(d if isinstance(d, int) else primes[d] for d in source.dims or ())
            for source in inputs
        }
        if dims:
            walk(graph, shapes, watch=self._watch)

    def _watch(self, step: Step) -> None:
        for misfit in step.misfits:
            self._tie(misfit.got, misfit.needed)
        if step.operator.type == "Compress" and (axis := step.attribute("axis")) is not None:
            self._tie(step.size(0, axis), step.size(1, 0))  # A shorter condition is only legal.
        self.roles += self._roles(step)

    def _tie(self, one: int | None, other: int | None) -> None:
        if one in self._dims and other in self._dims:
            self.ties.append((self._dims[one], self._dims[other]))

    def _roles(self, step: Step) -> Roles:
        kind, shape = step.operator.type, step.shape(0)
        if kind in _RECURRENT:
            order = (Role.TOKENS, Role.BATCH)
            yield from self._exactly(shape, order[::-1] if step.attribute("layout") else order)
        elif (
            kind == "Softmax"
            and len(shape) > 2
            and step.attribute("axis") in (None, -1, len(shape) - 1)
        ):
            yield from self._exactly(shape[-1:], [Role.TOKENS])
        elif kind == "ReverseSequence":
            yield from self._exactly([step.size(0, step.attribute("time_axis", 0))], [Role.TOKENS])
            yield from self._exactly([step.size(0, step.attribute("batch_axis", 1))], [Role.BATCH])
        elif kind == "Scan":
            axis = (step.attribute("scan_input_axes") or [0])[-1]
            yield from self._exactly([step.size(len(step.inputs) - 1, axis)], [Role.TOKENS])
        elif kind == "Gather" and len(shape) <= 2 and step.tensor(1).value is None:
            # Rows that data picks from are a table or a graph's nodes, and one would be too few.
            rows = step.size(0, step.attribute("axis", 0))
            if step.shape(1) and rows not in step.shape(1):
                yield from self._exactly([rows], [Role.TOKENS])
        elif kind in ("MaxRoiPool", "RoiAlign"):
            yield from self._exactly(step.shape(1)[:1], [Role.TOKENS])
            yield from self._padded(shape[:1:-1], [Role.PIXELS] * 2)
        elif kind == "Det":
            yield from self._exactly(shape[-2:], [Role.FEW] * 2)  # A large one overflows.
        elif kind == "GridSample":
            yield from self._exactly(step.shape(1)[1:-1], [Role.PIXELS] * 2)
        elif kind == "STFT":
            yield from self._padded(shape[1:2], [Role.SAMPLES])
        elif kind in _CONVOLUTIONS and len(shape) > 2:
            kernel = step.size(3 if kind == "QLinearConv" else 1, -1) or 0
            is_audio = shape[1] == 1 and kernel >= _AUDIO_KERNEL
            line = [Role.SAMPLES if is_audio else Role.TOKENS]
            spatial = line if len(shape) == 3 else [Role.PIXELS, Role.PIXELS, Role.DEPTH]
            yield from self._padded(shape[:1:-1], spatial)

    def _exactly(self, sizes: Sequence[int | None], roles: Sequence[Role]) -> Roles:
        pairs = zip(sizes, roles, strict=False)
        return ((self._dims[size], role) for size, role in pairs if size in self._dims)

    def _padded(self, sizes: Sequence[int | None], roles: Sequence[Role]) -> Roles:
        near = [
            next((p for p in self._dims if 0 <= (size or 0) - (p or 0) < _PADDING), None)
            for size in sizes
        ]
        return self._exactly(near, roles)


def _primes() -> Iterator[int]:
    number = _FIRST_PRIME
    while True:
        if all(number % factor for factor in range(3, math.isqrt(number) + 1, 2)):
            yield number
            number += _PADDING
        number += 2
