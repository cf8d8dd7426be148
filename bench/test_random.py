"""Random batches on one CPU thread."""

import platform
from functools import partial

import jax
import numpy as np
import pytest
import torch

import samefeed as sf
from figures import BEST_PEER, median_seconds
from workloads import IMAGES, TOKEN_INPUTS, VOCABULARY, images, polygraphy_images, tokens

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)  # or it makes int32 when asked for int64
generator = np.random.default_rng(0)
ars5 = None
if platform.machine() == "x86_64":  # Intel builds it for no other CPU
    import mkl_random

    ars5 = mkl_random.MKLRandomState(0, brng="ARS5")


def jax_fastest(draw, **arguments):
    """Compiled, with whichever of JAX's generators is the fastest at this."""

    def call_with(impl):
        key, steps = jax.random.key(0, impl=impl), iter(range(2**31))
        compiled = jax.jit(lambda step: draw(jax.random.fold_in(key, step), **arguments))
        return lambda: compiled(next(steps)).block_until_ready()

    calls = {impl: call_with(impl) for impl in ("threefry2x32", "rbg")}
    seconds = median_seconds(calls)
    return calls[min(seconds, key=seconds.get)]


def memory_fill(dtype):
    """The limit: memset, into memory that is already mapped."""
    return partial(np.empty(IMAGES, dtype).view(np.uint8).fill, 1)


def ars5_words():
    return ars5.randint(0, 2**32, IMAGES, np.uint32)


def floats_from_ars5_words():
    """As an expert would, since it has no float32 sampler: in place, through the mantissa."""
    words = ars5_words()
    words >>= 9
    words |= 0x3F800000
    floats = words.view(np.float32)
    floats -= 1
    return floats


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_uniform(compare, one_thread, isa, dtype):
    peers = {
        "NumPy": lambda: generator.random(IMAGES, np.float32).astype(dtype, copy=False),
        "torch": lambda: torch.rand(IMAGES, dtype=getattr(torch, dtype)),
        "JAX": jax_fastest(jax.random.uniform, shape=IMAGES, dtype=dtype),
    }
    if dtype != "bfloat16":
        peers["Polygraphy"] = polygraphy_images(dtype)
    if dtype == "float32" and ars5:
        assert abs(floats_from_ars5_words().mean() - 0.5) < 0.01
        peers["mkl_random"] = lambda: ars5.random_sample(IMAGES).astype(np.float32)
        peers["mkl_random's raw words"] = floats_from_ars5_words
    peers["memory fill"] = memory_fill(dtype)
    targets = {BEST_PEER: 3.5 if dtype == "float32" else 12}
    compare(f"Uniform {dtype}, {isa}", images(dtype), peers, targets)


def test_normal(compare, one_thread, isa):
    peers = {
        "NumPy": lambda: generator.standard_normal(IMAGES, np.float32),
        "torch": lambda: torch.randn(IMAGES),
        "JAX": jax_fastest(jax.random.normal, shape=IMAGES, dtype="float32"),
        "memory fill": memory_fill("float32"),
    }
    compare(f"Normal float32, {isa}", images("float32", sf.Normal(0, 1)), peers, {BEST_PEER: 3.25})


@pytest.mark.parametrize(
    ("dtype", "count", "target"), [("int64", VOCABULARY, 4), ("uint8", 256, 6)]
)
def test_integers(compare, one_thread, isa, dtype, count, target):
    peers = {
        "NumPy": lambda: generator.integers(0, count, IMAGES, dtype),
        "torch": lambda: torch.randint(0, count, IMAGES, dtype=getattr(torch, dtype)),
        "JAX": jax_fastest(jax.random.randint, shape=IMAGES, minval=0, maxval=count, dtype=dtype),
        "Polygraphy": polygraphy_images(dtype, (0, count - 1)),
    }
    if dtype == "uint8":  # the full range needs no sampler, so an expert takes the bits themselves
        raw = partial(generator.bit_generator.random_raw, np.prod(IMAGES) // 8)
        peers["NumPy's raw bits"] = lambda: raw().view(dtype).reshape(IMAGES)
        peers["JAX"] = jax_fastest(jax.random.bits, shape=IMAGES, dtype=dtype)
    peers["memory fill"] = memory_fill(dtype)
    ours = images(dtype, sf.Integers(0, count - 1))
    compare(f"{dtype} in 0..{count - 1}, {isa}", ours, peers, {BEST_PEER: target})


@pytest.mark.skipif(ars5 is None, reason="mkl_random needs x86-64")
def test_raw_words(compare, one_thread, isa):
    ours = images("uint32", sf.Integers(0, 2**32 - 1))
    compare(f"Raw 32-bit words, {isa}", ours, {"mkl_random": ars5_words})


def test_token_inputs(compare, one_thread, isa):
    def three(draw):
        return lambda: {name: draw(0, VOCABULARY, (1, 128)) for name in TOKEN_INPUTS}

    peers = {"NumPy": three(generator.integers), "torch": three(torch.randint)}
    compare(f"Three int64 [1,128] inputs, {isa}", tokens(), peers, {"torch": 3})
