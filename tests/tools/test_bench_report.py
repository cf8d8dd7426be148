"""`make bench` writes the figures of the README and of the manual."""

import importlib
import re
import shutil

import pytest

from support.snippets import ROOT

MACHINE = {
    "cpu": {"count": 2, "brand_raw": "A CPU", "arch_string_raw": "x86_64", "flags": ["avx2"]},
    "python_version": "3.11.0",
}
PAGES = "README.md", "docs/performance.md"


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    module = importlib.import_module("report")
    monkeypatch.setattr(module, "draw", lambda figures, path: None)
    return module


def written(report, folder, headlines):
    """The pages, after a run in which each peer took 12.5 times as long: short of the target."""
    (folder / "docs").mkdir()
    for page in PAGES:
        shutil.copy(ROOT / page, folder / page)
    benchmarks = []
    for _, module, title, peers in headlines:
        times, targets = dict.fromkeys(peers, 0.025), dict.fromkeys(peers, 99)
        figure = {"title": title, "ours": 0.002, "peers": times, "targets": targets}
        benchmarks.append(
            {"fullname": f"bench/{module}.py::x", "extra_info": {"figures": [figure]}}
        )
    report.write([{"benchmarks": benchmarks, "machine_info": MACHINE}], folder)
    return [(folder / page).read_text() for page in PAGES]


def test_a_run_writes_both_pages_without_its_targets(report, tmp_path):
    readme, page = written(report, tmp_path, report.HEADLINES)
    assert "| The same in float16 | 12.5x Polygraphy, 12.5x torch |" in readme
    assert "| Uniform float16, avx2 | 2.00 ms | Polygraphy 12.5x; torch 12.5x |\n" in page
    assert "2 cores of A CPU" in page and "MISSED" not in page


def test_part_of_a_run_leaves_the_readme(report, tmp_path):
    assert written(report, tmp_path, report.HEADLINES[1:])[0] == (ROOT / "README.md").read_text()


def test_the_readme_repeats_the_manuals_figures(report):
    readme, page = ((ROOT / page).read_text() for page in PAGES)
    for label, module, title, peers in report.HEADLINES:
        table = page.partition(f"<!-- {module} -->")[2].partition("<!-- end -->")[0]
        (row,) = re.findall(rf"^\| {re.escape(title)} \| .* \| (.*) \|$", table, re.MULTILINE)
        ratios = dict(each.rsplit(" ", 1) for each in row.split("; "))
        assert f"| {label} | {', '.join(f'{ratios[peer]} {peer}' for peer in peers)} |" in readme
