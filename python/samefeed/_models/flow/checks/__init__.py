"""What operators demand of the sizes that reach them. To cover another, add a line to a table."""

from samefeed._models.flow.checks import layers, tensors
from samefeed._models.flow.step import Step

CHECKS = tensors.CHECKS | layers.CHECKS
# Operators with several operands whose sizes need not agree, or that `outputs` checks.
_INDEPENDENT = {
    "CastLike", "Clip", "CumSum", "DFT", "Dropout", "Expand", "GatherBlockQuantized",
    "OneHot", "Range", "Reshape", "Resize", "Tile", "Trilu", "Unsqueeze", "Upsample",
    "Binarizer", "LabelEncoder", "Normalizer", "ZipMap",
}  # fmt: skip


def is_fully_checked(step: Step) -> bool:
    """Tell whether the checks cover all that an operator may demand of sizes."""
    kind = step.operator.type
    if kind in CHECKS or kind in _INDEPENDENT or kind.startswith("Reduce"):
        return kind not in ("Attention", "RotaryEmbedding")
    is_classical = step.operator.node.domain == "ai.onnx.ml"  # Their weights are attributes.
    return len(step.inputs) < 2 and not is_classical
