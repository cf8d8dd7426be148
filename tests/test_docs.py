"""The snippets of the manual run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import samefeed as sf
from samefeed._cli import main
from support.onnx_models import build
from support.snippets import PAGES, ROOT, blocks, needs, run_python
from support.torchrun_jobs import finished, torchrun

_TOKENS = "int64[batch, sequence_length]"
ENCODER = build(
    f"{_TOKENS} input_ids, {_TOKENS} attention_mask",
    "words = Gather(table, input_ids) y = ReduceMean<keepdims = 0>(words)",
    "float y",
    table=(30522, 4),
)
CLASSIFIER = build(
    "float[batch, 1, 8, 8] pixel_values",
    "y = Conv(pixel_values, w)",
    "float[batch, 4, 6, 6] y",
    w=(4, 1, 3, 3),
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds the files that the manual speaks of."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name in ("model.onnx", "minilm.onnx"):
        onnx.save(ENCODER, name)
    onnx.save(CLASSIFIER, "digits.onnx")
    for name in ("val.h5", "digits.h5"):
        with h5py.File(name, "w") as file:
            file["images"] = np.random.default_rng(0).random((40, 1, 8, 8), np.float32)
    return tmp_path


def pages_with(language):
    return [page for page in PAGES if any(not needs(block) for block in blocks(page, language))]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("page", pages_with("python"))
def test_python_snippets(page, folder):
    given = {"x": np.ones((64, 2)), "y": np.arange(64), "epochs": 1, "sf": sf, "torch": torch}
    assert run_python(page, given if page == "docs/distributed.md" else {})


def test_the_training_guide_resumes_exactly(folder):
    """The second run starts from the first's last checkpoint, which is in mid-epoch."""
    first, second = {}, {}
    run_python("docs/start-training.md", first)
    run_python("docs/start-training.md", second)
    assert 0 <= second["step"] < first["step"]
    assert torch.equal(second["model"].weight, first["model"].weight)


def run_command(program, *words):
    if program == "samefeed":
        return main(words)
    if program == "torchrun":
        _, ranks, *command = words
        with torchrun(int(ranks), *command) as job:
            return finished(job)[0]
    return subprocess.run([Path(sys.executable).with_name(program), *words]).returncode


def commands(page):
    """Those of `make`, `pip` and `pytest` are what CI itself runs."""
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    split = (shlex.split(line, comments=True) for line in lines)
    return [words for words in split if words[:1] in (["samefeed"], ["polygraphy"], ["torchrun"])]


def with_commands():
    for page in filter(commands, PAGES):
        slow = any(words[0] == "torchrun" for words in commands(page))
        yield pytest.param(page, marks=[pytest.mark.stress] * slow)


def save_pictures_and_text(folder):
    """With a model for each."""
    (folder / "photos").mkdir()
    for shade in (50, 100, 200):
        Image.new("RGB", (20, 12), (shade,) * 3).save(f"photos/{shade}.jpg")
    pixels = "float[batch, 3, 8, 8] x"
    onnx.save(
        build(pixels, "y = Conv(x, w)", "float[batch, 4, 6, 6] y", w=(4, 3, 3, 3)), "resnet.onnx"
    )
    (folder / "sentences.txt").write_text("one\none two\ntwo one two\n")
    tokenizer = Tokenizer(models.WordLevel({"one": 0, "two": 1}, "one"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    body, output = "x = Gather(table, input_ids) y = MatMul(x, w)", "float[batch, tokens, 8] y"
    onnx.save(build(f"{_TOKENS} input_ids", body, output, table=(2, 8), w=(8, 8)), "bert.onnx")


@pytest.mark.parametrize("page", list(with_commands()))
def test_shell_snippets(page, folder):
    save_pictures_and_text(folder)
    (folder / "table.csv").write_text("age,visits,income,label\n31,2,1.5,0\n45,1,2.5,1\n")
    onnx.save(build("float[batch, 3] X", "y = Relu(X)", "float[batch, 3] y"), "tabular.onnx")
    for words in commands(page):
        onnx.save(CLASSIFIER if "val.h5" in words else ENCODER, "model.onnx")
        assert run_command(*words) == 0, shlex.join(words)


@pytest.mark.parametrize("page", PAGES)
def test_every_block_has_a_known_language(page):
    """Or the tests above would pass it by."""
    fences = re.findall(r"^```(\w*)$", (ROOT / page).read_text(), re.MULTILINE)
    assert set(fences[::2]) <= {"python", "sh", "text", "pycon"}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = ROOT / page
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\]\((docs/[\w-]+\.md)", (ROOT / "README.md").read_text())) == {
        *PAGES[1:]
    }
