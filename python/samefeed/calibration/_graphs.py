"""Small edits of an ONNX graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

ONNX_DOMAINS = ("", "ai.onnx")


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for each in all_graphs(graph) for node in each.node)


def reads(node: NodeProto) -> Iterator[str]:
    """Its inputs, and whatever its subgraphs might take from around them."""
    yield from filter(None, node.input)
    for inner in subgraphs(node):
        yield from (value.name for value in inner.output)
        for each in inner.node:
            yield from reads(each)


def needed_for(nodes: Iterable[NodeProto], tensors: Iterable[str]) -> tuple[list[int], set[str]]:
    """The places of the nodes that make these tensors, and every tensor that is involved."""
    needed, places = set(tensors), []
    for place, node in reversed(list(enumerate(nodes))):
        if needed.intersection(node.output):
            needed.update(reads(node))
            places.append(place)
    return places[::-1], needed


def sort_nodes(graph: GraphProto) -> None:
    """ONNX asks for this order, but ONNX Runtime does not, and some converters ignore it."""
    from graphlib import TopologicalSorter

    nodes = list(graph.node)
    maker = {name: place for place, node in enumerate(nodes) for name in node.output}
    earlier = {
        place: {maker[name] for name in reads(node) if name in maker} - {place}
        for place, node in enumerate(nodes)
    }
    if any(other > place for place, others in earlier.items() for other in others):
        set_nodes(graph, [nodes[place] for place in TopologicalSorter(earlier).static_order()])


def set_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """The graph then holds copies."""
    old = len(graph.node)
    graph.node.extend(nodes)
    del graph.node[:old]


def prune(graph: GraphProto) -> None:
    """Drops the nodes and weights that no output needs."""
    places, needed = needed_for(graph.node, (value.name for value in graph.output))
    set_nodes(graph, [graph.node[place] for place in places])
    unused = {tensor.name for tensor in graph.initializer} - needed
    drop(graph.initializer, lambda tensor: tensor.name in unused)
    drop(graph.input, lambda value: value.name in unused)
    drop(graph.value_info, lambda value: value.name not in needed)


def drop(entries: Any, unwanted: Callable[[Any], bool]) -> None:
    for place in reversed(range(len(entries))):
        if unwanted(entries[place]):
            del entries[place]


def namer(graph: GraphProto) -> Callable[[str], str]:
    """A function that turns a wish into a name which no tensor or node has yet."""
    taken = {name for node in all_nodes(graph) for name in (node.name, *node.input, *node.output)}
    for each in all_graphs(graph):
        taken.update(value.name for value in each.input)
        taken.update(tensor.name for tensor in each.initializer)

    def fresh(wish: str) -> str:
        names = (f"{wish}_{number}" if number else wish for number in count())
        name = next(name for name in names if name not in taken)
        taken.add(name)
        return name

    return fresh
