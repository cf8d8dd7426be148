"""Runs a graph on shapes alone, to find where sizes do not fit. It needs no weights.

`walker` visits the nodes. At each, `checks` says what the operator demands of its inputs,
`folding` computes the small tensors that shapes are made from, and ONNX infers the rest.
"""

from samefeed._models.flow.step import Misfit, Operator, Shape, Step
from samefeed._models.flow.walker import Walk, walk

__all__ = ["Misfit", "Operator", "Shape", "Step", "Walk", "walk"]
