"""Bad input gets an error that names the cause, before any memory is touched."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import samefeed as sf
from samefeed import Arrays, Constant, Feed, Field, Integers, Normal, Prefix, Random, Uniform

SOURCE = Random({"image": Field((3,)), "other": Field((3,))})
NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Field((3, -1)), ValueError, r"shape \(3, -1\) must be at least 0, not -1"),
        (lambda: Field((2**40, 2**40)), ValueError, "overflows"),
        (lambda: Field((0, 2**70)), ValueError, "overflows"),
        (lambda: Field((2.5,)), TypeError, "whole number, not 2.5"),
        (lambda: Field((1,) * 40), ValueError, "31 axes"),
        (lambda: Field(1, "flaot32"), ValueError, "did you mean 'float32'"),
        (lambda: Field(1, "float"), ValueError, "ambiguous"),
        (lambda: Field(1, np.complex64), ValueError, "no dtype 'complex64'"),
        (lambda: Field(1, values=(0, 1)), TypeError, r"such as Uniform\(0, 1\)"),
        (lambda: Uniform(2, 1), ValueError, "reversed"),
        (lambda: Integers(2, 1), ValueError, "reversed"),
        (lambda: Prefix(2, 1), ValueError, "reversed"),
        (lambda: Uniform(NAN, 1), ValueError, "low must be finite, not nan"),
        (lambda: Uniform(0, INF), ValueError, "high must be finite"),
        (lambda: Uniform(0, 10**400), ValueError, "high must be finite"),
        (lambda: Uniform("0", 1), TypeError, "must be a number, not '0'"),
        (lambda: Integers(0, 2.5), TypeError, "whole number"),
        (lambda: Normal(0, -1), ValueError, "std must not be negative"),
        (lambda: sf.Bernoulli(1.5), ValueError, "from 0 to 1, not 1.5"),
        (lambda: Constant(b"a"), TypeError, "real numbers"),
        (lambda: Field(1, "float16", Uniform(0, 1e6)), ValueError, "largest value is 65504"),
        (lambda: Field(1, "float8_e4m3fn", Normal(500, 1)), ValueError, "largest value is 448"),
        (lambda: Field(1, "float16", Uniform(1.0001, 1.0002)), ValueError, "no value in the range"),
        (lambda: Field(1, "int8", Integers(0, 128)), ValueError, "from -128 to 127"),
        (lambda: Field(1, "bfloat16", Integers(0, 257)), ValueError, "from -256 to 256"),
        (lambda: Field(1, "bool", Integers(0, 2)), ValueError, "from 0 to 1"),
        (lambda: Field(1, "int32", Uniform(0, 1)), ValueError, "use Integers"),
        (lambda: Field(1, "uint8", Constant(-1)), ValueError, "from 0 to 255"),
        (lambda: Field(1, "int64", Constant(2.0**63)), ValueError, "int64 cannot hold"),
        (lambda: Field(1, "int32", Constant(0.5)), ValueError, "use whole numbers"),
        (lambda: Field(1, "float16", Constant(1e5)), ValueError, "65504"),
        (lambda: Field(1, "float8_e4m3fn", Constant(INF)), ValueError, "no infinity"),
        (lambda: Field(3, values=Constant([1, 2])), ValueError, r"\(2,\) does not broadcast"),
        (lambda: Field(8, values=Prefix(1, 9)), ValueError, "last axis of at least 9"),
        (lambda: Random({"x": (3,)}), TypeError, "field 'x' must be a Field"),
        (lambda: Random({1: Field(1)}), TypeError, "name must be a string"),
        (lambda: Random({"x": Field(2**20)}, 2**50), ValueError, "end of the stream of field 'x'"),
        (lambda: Feed({"x": Field(1)}), TypeError, r"Random\(fields\)"),
        (lambda: Feed("rows.csv"), TypeError, r"sf\.open\(path\) for a file"),
        (lambda: Feed(SOURCE, 2**50), MemoryError, r"24 PiB.*'image'.*smaller batch"),
        (lambda: Feed(SOURCE, 0), ValueError, "batch_size must be at least 1, not 0"),
        (lambda: Feed(SOURCE, seed=-1), ValueError, "seed must be at least 0"),
        (lambda: Feed(SOURCE, seed=2**64), ValueError, r"seed must be below 2\*\*64"),
        (lambda: Feed(SOURCE, order="shufle"), ValueError, "did you mean 'shuffle'"),
        (lambda: Feed(SOURCE, order="shuffle"), ValueError, "give Random its `rows`"),
        (lambda: Feed(SOURCE[:3], 4, order="windows"), ValueError, "4 rows does not fit in 3"),
        (lambda: Feed(SOURCE, last="pad"), ValueError, "'short', 'drop', 'wrap'"),
        (lambda: Feed(SOURCE, to="pytorch"), ValueError, "did you mean 'torch'"),
        (lambda: Feed(SOURCE, to="cupy"), ValueError, "no tensors on cpu"),
        (lambda: Feed(SOURCE, device="gpu0"), ValueError, "'cuda:N', not 'gpu0'"),
        (lambda: Feed(SOURCE, shard=(2, 2)), ValueError, "rank 2 is outside a world of 2"),
        (lambda: Feed(SOURCE, shard=(-1, 2)), ValueError, "rank must be at least 0"),
        (lambda: Feed(SOURCE, dtypes={"imgae": "int8"}), ValueError, "did you mean 'image'"),
        (lambda: Feed(SOURCE, structure=("imag",)), ValueError, "did you mean 'image'"),
        (lambda: SOURCE[:9].split([0.5, 0.5]), ValueError, "from 0 to 1, not"),
        (lambda: SOURCE[3], TypeError, "takes slices"),
        (lambda: SOURCE[3:], ValueError, "needs a stop"),
        (lambda: SOURCE[:9].split(1.5), ValueError, "from 0 to 1, not 1.5"),
        (lambda: Arrays({"x": [1, 2], "y": [1]}), ValueError, "'x' has 2, 'y' has 1 rows"),
        (lambda: Arrays({"x": np.array([None])}), TypeError, "'x' holds Python objects"),
        (lambda: Arrays({"x": [[1], [1, 2]]}), ValueError, "array 'x'"),
        (lambda: Arrays({"x": np.array(1)}), ValueError, "'x' is a scalar"),
        (lambda: Arrays({"x": "data.npy"}), TypeError, "array 'x' is a str"),
        (lambda: Arrays({"x": np.ma.masked_less([1, 2], 2)}), ValueError, "masked values"),
        (lambda: Arrays({"x": torch.eye(2).to_sparse()}), TypeError, "sparse"),
        (lambda: Arrays({}), ValueError, "at least one array"),
        (lambda: Feed(Arrays({"x": ["a"]}), to="torch"), TypeError, "to='torch' cannot hold"),
        (lambda: sf.fill(np.empty(2), Uniform(0, 1), start=2**64 - 1), ValueError, "pass the end"),
        (lambda: sf.set_num_threads(0), ValueError, "at least 1"),
    ],
)
def test_the_error_names_the_cause(build, error, message):
    with pytest.raises(error, match=message):
        build()


def read_only():
    array = np.zeros((2, 3), np.float32)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        (read_only(), ValueError, "is read-only"),
        (torch.zeros(2, 3, requires_grad=True), ValueError, "requires gradients"),
        (np.zeros((2, 6), np.float32)[:, ::2], ValueError, "is strided"),
        (torch.zeros(3, 2).T, ValueError, "is strided"),
        (torch.zeros(1, 3).expand(2, 3), ValueError, "is strided"),
        (np.zeros((2, 3), ">f4"), ValueError, "byte order"),
        (
            np.zeros((3, 3), np.float32),
            ValueError,
            r"shape \(3, 3\), but this batch needs \(2, 3\)",
        ),
        (np.zeros((2, 3)), TypeError, "dtype float64, but needs float32"),
        ([[0.0] * 3] * 2, TypeError, "is a list"),
    ],
)
def test_a_bad_out_leaves_the_good_ones_untouched(tensor, error, message):
    good = np.zeros((2, 3), np.float32)
    with pytest.raises(error, match=r"out\['other'\].*" + message):
        Feed(SOURCE, 2).batch(0, out={"image": good, "other": tensor})
    assert not good.any()


def test_misnamed_and_overlapping_outputs():
    feed, array = Feed(SOURCE, 2), np.zeros((3, 3), np.float32)
    with pytest.raises(ValueError, match="did you mean 'image'"):
        feed.batch(0, out={"imge": array[:2]})
    with pytest.raises(ValueError, match="overlap"):
        feed.batch(0, out={"image": array[:2], "other": array[1:]})
    assert not array.any()


def run(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_instruction_set_can_be_forced():
    script = "import samefeed; print(samefeed.build_info()['isa'])"
    assert run(script, SAMEFEED_ISA="scalar").stdout == "scalar\n"
    assert (
        "SAMEFEED_ISA is 'mmx', but this CPU runs scalar" in run(script, SAMEFEED_ISA="mmx").stderr
    )


def test_cuda_never_falls_back_to_the_cpu():
    script = "import samefeed as sf; sf.Feed(sf.Random({}), device='cuda', to='dlpack')"
    message = run(script, CUDA_VISIBLE_DEVICES="").stderr.splitlines()[-1]
    causes = ["no NVIDIA driver", "too old", "no CUDA device is visible"]
    causes = causes if sf.build_info()["cuda"] else ["built without CUDA"]
    assert message.startswith("RuntimeError") and any(cause in message for cause in causes)


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"samefeed\[torch\]"):
        Feed(SOURCE, to="torch")


@pytest.mark.parametrize("variable", ["SAMEFEED_ISA", "SAMEFEED_POOL_BYTES"])
def test_a_bad_setting_is_one_message_on_the_command_line(variable):
    done = run("from samefeed._cli import main; exit(main(['bench']))", **{variable: "1G"})
    assert done.returncode == 1 and variable in done.stderr and "Traceback" not in done.stderr
