"""One item of `DataLoader`, beside Polygraphy's own class."""

import pytest
from polygraphy.common import TensorMetadata
from polygraphy.comparator import DataLoader as Original

from samefeed import DataLoader
from workloads import IMAGES, TOKEN_INPUTS

CASES = {
    "float32 [32,3,224,224]": (("image",), "float32", IMAGES, 8),
    "Three int64 [1,128] inputs": (TOKEN_INPUTS, "int64", (1, 128), 50),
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

    compare(case, one_item(DataLoader), {"Polygraphy": one_item(Original)}, {"Polygraphy": target})
