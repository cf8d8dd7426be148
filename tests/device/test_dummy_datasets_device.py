"""Neural Compressor's dummy datasets, made in device memory."""

from itertools import islice

import controls
import pytest
from twins import same_bytes

from samefeed import BaseDataLoader, DummyDataset, DummyDatasetV2

pytestmark = pytest.mark.gpu

ON_DEVICE = {"device": "cuda", "to": "dlpack"}


def finite(**options):
    return DummyDataset([(11, 5, 3), (11, 7)], dtype=["float16", "int8"], label=False, **options)


def endless(**options):
    return DummyDatasetV2((5, 3), (), dtype=["float32", "bool"], **options)


def same_items(found, expected):
    for ours, theirs in zip(islice(found, 3), islice(expected, 3), strict=True):
        for tensor, array in zip(ours, theirs, strict=True):
            assert tensor.device == "cuda:0"
            same_bytes(tensor.numpy(), array)


@pytest.mark.parametrize("make", [finite, endless])
def test_samples_equal_the_cpus(make):
    same_items(make(seed=3, **ON_DEVICE), make(seed=3))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("make", [finite, endless])
def test_batches_equal_the_cpus(make, shuffle):
    same_items(*(BaseDataLoader(d, 4, shuffle=shuffle) for d in (make(**ON_DEVICE), make())))


@pytest.mark.standin
@pytest.mark.parametrize("make", [finite, endless])
def test_a_batch_is_one_launch_and_no_copy(make):
    batches = iter(BaseDataLoader(make(**ON_DEVICE), 4, shuffle=True))
    next(batches)
    with controls.counted() as calls:
        next(batches)
    assert calls["cudaLaunchKernelEx"] == 1
    assert not {"copy from host", "copy to host"} & set(calls)


@pytest.mark.real_gpu
def test_torch_samples_are_stacked_on_the_device():
    torch = pytest.importorskip("torch", reason="needs a GPU build of torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU build of torch")
    (batch,) = BaseDataLoader(finite(device="cuda", to="torch"), batch_sampler=[[7, 2]])
    (expected,) = BaseDataLoader(finite(), batch_sampler=[[7, 2]])
    for tensor, array in zip(batch, expected, strict=True):
        assert tensor.is_cuda
        same_bytes(tensor.cpu().numpy(), array)
