"""Each failure names its cause and its cure, and the feed works again where CUDA allows it."""

import controls
import driver
import numpy as np
import pytest
from twins import same_batch

import samefeed as sf

pytestmark = pytest.mark.gpu

SOURCE = sf.Random({"x": sf.Field((6,))})


def on_device(source=SOURCE, batch_size=2, device="cuda"):
    return sf.Feed(source, batch_size, device=device, to="dlpack")


def check_works(feed):
    same_batch(feed[1], sf.Feed(feed.source, feed.batch_size)[1])


@pytest.mark.standin
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("driver", 0, "no NVIDIA driver was found; install version 580"),
        ("driver", 12020, "too old: it supports CUDA 12.2 .* update the driver to 580"),
        ("devices", 0, "no CUDA device is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"),
    ],
)
def test_cuda_cannot_start(in_new_process, name, value, message):
    in_new_process(f"""
        import controls, pytest, samefeed as sf, test_device_errors as tests
        with controls.setting({name!r}, {value}):
            with pytest.raises(RuntimeError, match={message!r}):
                tests.on_device()
            assert sf.build_info()["devices"] == []
        tests.check_works(tests.on_device())
    """)


def test_no_such_device():
    with pytest.raises(RuntimeError, match=r"no device cuda:99; this process sees .*cuda:0"):
        on_device(device="cuda:99")


def test_a_batch_larger_than_the_device():
    with pytest.raises(MemoryError, match=r"24 TiB, but cuda:0 has .* smaller batch"):
        on_device(batch_size=2**40)


@pytest.mark.standin
def test_out_of_memory():
    feed = on_device(sf.Random({"x": sf.Field((123456,))}))
    with controls.setting("memory", 1000), pytest.raises(RuntimeError) as caught:
        feed[0]
    assert isinstance(caught.value, MemoryError)
    caught.match(r"allocate \d+ bytes of device memory.*out of memory; use a smaller batch")
    check_works(feed)


@pytest.mark.standin
def test_idle_memory_is_given_up_before_an_allocation_fails():
    on_device()[0]
    feed = on_device(sf.Random({"x": sf.Field((234567,))}))
    controls.fail("cudaMalloc", 2)
    with controls.counted() as calls:
        check_works(feed)
    assert calls["cudaFree"] > 0


@pytest.mark.standin
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (701, "cudaErrorLaunchOutOfResources.*samefeed doctor"),
        (209, "no code for the card; .*CUDAARCHS=native"),
        (700, "unusable until the process restarts; run with CUDA_LAUNCH_BLOCKING=1"),
    ],
)
def test_a_failed_launch(error, message):
    feed = on_device()
    controls.fail("cudaLaunchKernelEx", error)
    with pytest.raises(RuntimeError, match=f"could not launch a kernel.*{message}"):
        next(iter(feed))
    assert feed.state_dict()["step"] == 0
    check_works(feed)


def test_a_forked_child(in_new_process):
    in_new_process("""
        import os, pytest, samefeed as sf, test_device_errors as tests
        feed = tests.on_device()
        batch = feed[0]
        if (child := os.fork()) == 0:
            for attempt in (lambda: feed[0], tests.on_device, batch["x"].numpy):
                with pytest.raises(RuntimeError, match='forked .* "spawn"'):
                    attempt()
            del attempt, batch, feed
            os._exit(sf.Feed(tests.SOURCE)[0]["x"].size)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 6
        tests.check_works(feed)
    """)


def test_a_tensor_on_the_wrong_side():
    feed, host = on_device(), np.zeros((2, 6), np.float32)
    buffer = feed[0]["x"]
    with pytest.raises(ValueError, match=r"out\['x'\] is on cpu, but must be on cuda:0; move"):
        feed.batch(0, out={"x": host})
    with pytest.raises(ValueError, match="is on cuda:0, but must be on cpu"):
        sf.Feed(SOURCE, 2).batch(0, out={"x": buffer})
    with pytest.raises(ValueError, match="out is on cpu, but device is cuda:0"):
        sf.fill(host, sf.Uniform(0, 1), device="cuda")
    with pytest.raises(ValueError, match="array 'x' is on cuda:0, but the feed is for cpu"):
        sf.Feed(sf.Arrays({"x": buffer}))
    assert not host.any()
    check_works(feed)


def test_a_tensor_on_another_device(second_device):
    tensor = driver.Foreign(driver.Memory(size=48, device=second_device), (2, 6), np.float32)
    with pytest.raises(ValueError, match="is on cuda:1, but must be on cuda:0"):
        on_device().batch(0, out={"x": tensor})
    with pytest.raises(ValueError, match="use device='cuda:1'"):
        on_device(sf.Arrays({"x": tensor}))


def test_numpy_has_no_device_tensors():
    with pytest.raises(ValueError, match="to='numpy' has no tensors on cuda:0; there, `to` may be"):
        sf.Feed(SOURCE, device="cuda")


def test_a_dtype_that_the_framework_lacks(framework):
    with pytest.raises(TypeError, match="'x' is float8_e5m2, which to='cupy' cannot hold"):
        sf.Feed(SOURCE, device="cuda", to="cupy", dtypes={"x": "float8_e5m2"})


@pytest.mark.standin
def test_a_cpu_build_of_torch():
    import torch

    if torch.cuda.is_available():
        pytest.skip("needs a torch that cannot use a GPU")
    with pytest.raises(RuntimeError, match="install a CUDA build of torch"):
        sf.Feed(SOURCE, device="cuda", to="torch")
