"""Run the `>>>` examples in the package's docstrings, and require one of each public function."""

import ast
import doctest
import importlib
import inspect
import pkgutil

import matplotlib.pyplot as plt
import pytest

from tests.test_architecture import MODULE_PATHS
from tests.test_manual import API_PATHS

DOCTEST_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def collect_doctests():
    """Yield each docstring that has examples, from the source: a decorator can hide `__doc__`."""
    for module_name, path in MODULE_PATHS.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                docstring = ast.get_docstring(node, clean=False) or ""
                if ">>>" in docstring:
                    name = f"{module_name}:{getattr(node, 'name', '__doc__')}"
                    line_index = node.body[0].lineno - 1
                    yield pytest.param(module_name, docstring, line_index, id=name)


def collect_public_functions():
    """Yield the functions that `docs/api.md` renders, alone or as members of a module."""
    for path in API_PATHS:
        target = pkgutil.resolve_name(path)
        if inspect.ismodule(target):
            for name, function in inspect.getmembers(target, inspect.isfunction):
                if function.__module__ == path and not name.startswith("_"):
                    yield pytest.param(function, id=f"{path}.{name}")
        elif not inspect.isclass(target):
            yield pytest.param(target, id=path)


@pytest.fixture
def isolated_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    yield
    plt.close("all")


@pytest.mark.usefixtures("isolated_output")
@pytest.mark.parametrize(("module_name", "docstring", "line_index"), list(collect_doctests()))
def test_docstring_example_prints_expected_output(module_name, docstring, line_index):
    module = importlib.import_module(module_name)
    test = doctest.DocTestParser().get_doctest(
        docstring, vars(module), module_name, module.__file__, line_index
    )
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=DOCTEST_FLAGS)
    results = runner.run(test, out=report.append)
    assert results.failed == 0, "".join(report)
    assert results.attempted > 0


@pytest.mark.parametrize("function", list(collect_public_functions()))
def test_public_function_has_an_example(function):
    assert doctest.DocTestParser().get_examples(inspect.getdoc(function) or "")
