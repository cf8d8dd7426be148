"""`help()` is enough: each public name describes its arguments, and has an example that runs."""

import doctest
import inspect
import re
import textwrap
from pkgutil import resolve_name

import h5py
import numpy as np
import onnx
import onnxruntime.quantization
import pytest
import torch

import samefeed as sf
from support import ROOT
from support.onnx_models import build

MODULES = (sf, sf.calibration, *(getattr(sf.compat, name) for name in sf.compat.__all__))
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
MEMBERS = {
    f"{name}.{member}": getattr(kind, member)
    for name, kind in PUBLIC.items()
    if inspect.isclass(kind)
    for member, value in vars(kind).items()
    if not member.startswith("_")
    and (inspect.isfunction(value) or isinstance(value, classmethod | property))
}
# A drop-in's methods are its original's, and the example of its class shows them.
WITH_EXAMPLES = PUBLIC | {
    name: member
    for name, member in MEMBERS.items()
    if name.startswith(("Feed.", "Source.")) and callable(member)
}
# These need a GPU, TensorRT or TensorFlow.
ONLY_COMPILED = {"Feed.capture", "tensorrt_calibrator", "to_tf_dataset"}


@pytest.mark.parametrize("name", PUBLIC | MEMBERS)
def test_the_docstring_names_every_argument(name):
    documented = (PUBLIC | MEMBERS)[name]
    assert documented.__doc__
    arguments = inspect.signature(documented).parameters if callable(documented) else {}
    assert not arguments.keys() - {"self", *re.findall(r"\w+", documented.__doc__)}


def test_the_reference_has_every_public_name_once():
    paths = re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(path.rpartition(".")[2] for path in paths) == sorted(PUBLIC)
    assert all(resolve_name(path) is PUBLIC[path.rpartition(".")[2]] for path in paths)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Those that the examples speak of."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    linear = build("float[batch, 4] x", "logits = MatMul(x, w)", "float[batch, 3] logits")
    weights = random.random((4, 3), np.float32)
    linear.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(linear, "model.onnx")
    ids, words = "int64[batch, sequence_length] input_ids", "float[batch, sequence_length, 4] y"
    onnx.save(build(ids, "y = Gather(table, input_ids)", words, table=(100, 4)), "bert.onnx")
    with h5py.File("rows.h5", "w") as file:
        file["x"] = random.random((64, 4), np.float32)
    threads = sf.build_info()["threads"]
    yield
    sf.set_num_threads(threads)


def example_in(text):
    """A doctest, or else the code that is indented under a blank line or `Example:`."""
    if ">>>" in text:
        return doctest.DocTestParser().get_examples(text)
    block = re.search(r"(?:\n|^Example:)\n((?:    .*\n\n?)+)", f"{text}\n", re.MULTILINE)
    return [doctest.Example(textwrap.dedent(block[1]), "")] if block else []


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name, files):
    statements = example_in(inspect.getdoc(WITH_EXAMPLES[name]))
    assert name.rpartition(".")[2] in "".join(each.source for each in statements)
    given = {"sf": sf, "np": np, "torch": torch, "onnxruntime": onnxruntime, **PUBLIC}
    for each in statements:
        code = compile(each.source, name, "eval" if each.want else "exec")
        if name not in ONLY_COMPILED:
            assert repr(eval(code, given)) == (each.want.strip() or "None")
