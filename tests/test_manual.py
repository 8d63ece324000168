"""Run the examples and the manual's Python blocks, and resolve the paths that the manual names."""

import inspect
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import matplotlib
import pytest

import pyomo_subset

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
API_PATHS = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")


def run_example(path, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [str(path), *arguments])
    runpy.run_path(str(path), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_python_blocks_of_page_run(page):
    namespace = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example_runs(example, monkeypatch, capsys):
    assert run_example(example, monkeypatch, capsys).strip()


def test_table_2_example_prints_published_optima(data_dir, tmp_path, monkeypatch, capsys):
    for name in ("d2_servo.linereg", "d7_breastcancer.linereg"):
        (tmp_path / name).symlink_to(data_dir / "uci" / name)
    table = run_example(ROOT / "examples" / "paper_table2.py", monkeypatch, capsys, str(tmp_path))
    assert re.findall(r"exact +(\S+) +(\d+) .*optimal", table) == [
        ("258.66", "9"),
        ("508.73", "10"),
    ]


def test_dotted_paths_in_the_manual_resolve():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    # A name with a version, such as `pyomo_subset.fit/1`, is a file format.
    paths = set(re.findall(r"\bpyomo_subset(?:\.\w+)+\b(?!/\d)", text))
    assert paths >= set(API_PATHS)
    for path in sorted(paths):
        pkgutil.resolve_name(path)


def test_source_paths_in_the_architecture_page_exist():
    text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", text)
    assert paths
    directories = (ROOT, ROOT / "pyomo_subset")
    assert [p for p in paths if not any((base / p).exists() for base in directories)] == []


def test_api_reference_renders_every_exported_function():
    rendered = [pkgutil.resolve_name(path) for path in API_PATHS]
    missing_names = [
        name
        for package in (pyomo_subset, pyomo_subset.study)
        for name in package.__all__
        if inspect.isfunction(getattr(package, name)) and getattr(package, name) not in rendered
    ]
    assert missing_names == []
