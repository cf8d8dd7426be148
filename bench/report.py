"""Writes the figures of docs/performance.md and the README from pytest-benchmark's JSON files.

Each table stands between `<!-- test_name -->` and `<!-- end -->`, and holds the figures of
bench/test_name.py. A table whose benchmarks did not run is left as it is.
"""

import json
import re
import sys
from collections import defaultdict
from importlib.metadata import distributions
from pathlib import Path

from chart import draw
from figures import Figure, shown

ROOT = Path(__file__).resolve().parents[1]
PEERS = {
    "NumPy": "numpy",
    "torch": "torch",
    "JAX": "jax",
    "mkl_random": "mkl_random",
    "ONNX Runtime": "onnxruntime",
    "Polygraphy": "polygraphy",
    "DALI": "nvidia-dali-cuda120",
    "pandas": "pandas",
    "h5py": "h5py",
    "pyarrow": "pyarrow",
    "datasets": "datasets",
}
# The README's rows: a label, and the module, title and peers of the figure that it repeats.
HEADLINES = [
    (
        "A random float32 batch of [32,3,224,224]",
        "test_random",
        "Uniform float32, avx2",
        ["Polygraphy", "torch", "NumPy"],
    ),
    ("The same in float16", "test_random", "Uniform float16, avx2", ["Polygraphy", "torch"]),
    (
        "A shuffled epoch of 200,000 x 64 floats",
        "test_datasets",
        "Shuffled epoch of 200,000 x 64 float32, avx2",
        ["torch's DataLoader", "ndarray.take"],
    ),
    (
        "A padded batch of token lists, with its mask",
        "test_ragged",
        "32 rows of 8 to 128 ids, padded, with a mask",
        ["datasets", "NumPy"],
    ),
    (
        "Random crops, flips and normalisation",
        "test_images",
        "32 crops of 224 pixels from 256",
        ["torch"],
    ),
    (
        "ResNet-18 after `calibrate --target cpu`",
        "test_int8",
        "ResNet-18, `--target cpu`, batch 1",
        ["float", "NNCF"],
    ),
]


def figures_by_module(runs):
    found = defaultdict(list)
    for run in runs:
        for benchmark in run["benchmarks"]:
            module = Path(benchmark["fullname"].partition("::")[0]).stem
            found[module] += [Figure(**each) for each in benchmark["extra_info"].get("figures", [])]
    return found


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def headlines(figures):
    """None unless all of them were measured, so that the README shows a single run."""
    rows = []
    for label, module, title, peers in HEADLINES:
        figure = next((each for each in figures[module] if each.title == title), None)
        if figure is None:
            print(f"The README is left as it is, since {module} gave no figure for: {title}")
            return None
        rows.append([label, ", ".join(f"{shown(figure.ratio(peer))}x {peer}" for peer in peers)])
    return table(["Case", "Speed"], rows)


def machine(info):
    cpu = info["cpu"]
    vectors = "AVX-512" if "avx512bw" in cpu["flags"] else "AVX2, no AVX-512"
    versions = ", ".join(
        f"{name} {found.version}"
        for name, package in PEERS.items()
        if (found := next(iter(distributions(name=package)), None))
    )
    return (
        f"Measured on {cpu['count']} cores of {cpu['brand_raw']} ({cpu['arch_string_raw']}, family "
        f"{cpu.get('family')}, {vectors if 'avx2' in cpu['flags'] else 'no AVX2'}), with\n"
        f"Python {info['python_version']}, {versions}."
    )


def rewrite(page, parts):
    text = re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda old: (
            f"<!-- {old[1]} -->\n{parts[old[1]]}\n<!-- end -->" if parts.get(old[1]) else old[0]
        ),
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    page.write_text(text, encoding="utf-8")


def write(runs, root):
    figures, header = figures_by_module(runs), ["Case", "samefeed", "Ratio to each peer"]
    parts = {name: table(header, map(Figure.cells, each)) for name, each in figures.items() if each}
    rewrite(root / "docs" / "performance.md", parts | {"machine": machine(runs[0]["machine_info"])})
    rewrite(root / "README.md", {"headlines": headlines(figures)})
    if figures["test_random"]:
        draw(figures["test_random"], root / "docs" / "performance.svg")


if __name__ == "__main__":
    write([json.loads(Path(path).read_text()) for path in sys.argv[1:]], ROOT)
