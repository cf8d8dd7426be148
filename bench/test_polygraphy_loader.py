"""One item of `DataLoader`, beside Polygraphy's own class."""

import pytest
from polygraphy.common import TensorMetadata
from polygraphy.comparator import DataLoader as Original

from samefeed import DataLoader

TOKENS = ("input_ids", "attention_mask", "token_type_ids")
CASES = {
    "float32 [32,3,224,224]": (("image",), "float32", (32, 3, 224, 224), 8),
    "3 x int64 [1,128]": (TOKENS, "int64", (1, 128), 50),
}


@pytest.mark.parametrize("case", CASES)
def test_one_item(compare, case):
    names, dtype, shape, target = CASES[case]

    def one_item(kind):
        loader = kind(iterations=10)
        loader.input_metadata = TensorMetadata()
        for name in names:
            loader.input_metadata.add(name, dtype, shape)
        assert [(v.dtype, v.shape) for v in loader[3].values()] == [(dtype, shape)] * len(names)
        return lambda: loader[3]

    compare(
        f"DataLoader, {case}",
        one_item(DataLoader),
        {"Polygraphy": one_item(Original)},
        {"Polygraphy": target},
    )
