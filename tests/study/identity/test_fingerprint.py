"""A run is repeated after any change in what its function refers to, and only then."""

import importlib
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from pyomo_subset.study import Method, make_instance
from pyomo_subset.study.identity import libraries
from pyomo_subset.study.identity.fingerprint import compute_fingerprint
from pyomo_subset.study.plan import plan_runs

# Each `<n>` is a constant that `compute_penalty` reaches by a different kind of reference.
MODULE_SOURCES = {
    "user_config": "WEIGHT = <0>\nUNUSED = <unused>\ndef get_offset(): return <1>\n",
    "user_late": "WEIGHT = <2>\n",
    "user_study": """
import collections, dataclasses, enum, functools, logging, math, re, types
import numpy as np
import user_config
from user_config import get_offset

class Meta(type):
    weight = <3>
class Base(metaclass=Meta):
    inherited = <4>
    def compute(self): return <5>
class Config(Base):
    weight = <6>
    class Nested:
        weight = <7>
    @property
    def scale(self): return <8>
    @staticmethod
    def get_static(): return <9>
    @classmethod
    def get_bound(cls): return <10>
@dataclasses.dataclass
class Record:
    weight: int = <11>
class Slotted:
    __slots__ = ("weight",)
class Level(enum.Enum):
    LOW = <12>
class Table(dict):
    def __missing__(self, key): return <13>
@functools.cache
def get_cached(): return <14>
def recurse(depth, weight=<15>): return recurse(depth - 1) if depth else weight

recurse.weight = <16>
slotted = Slotted()
slotted.weight = <17>
VALUES = [
    Config(), Record(), slotted, Level.LOW, Table(), get_cached, recurse, get_offset,
    types.SimpleNamespace(weight=<18>), collections.defaultdict(lambda: <19>),
    functools.partial(pow, <20>), np.array([Record(<21>)]), np.full(5000, <22>),
    {"alpha", "beta", "gamma", "<23>"}, re.compile("<24>"), np.random.default_rng(<25>),
    logging.getLogger("user"), math.log,
]

def compute_penalty(size):
    import user_late
    return size * user_config.WEIGHT * user_late.WEIGHT + 0 * len(VALUES)
""",
}
CONSTANT_COUNT = 26


@pytest.fixture
def import_penalty(tmp_path, monkeypatch):
    """Return a function that writes the modules, with one constant changed, and imports them."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in MODULE_SOURCES:
            sys.modules.pop(name, None)

    def import_function(changed_constant=None):
        unload_modules()
        for name, source in MODULE_SOURCES.items():
            for constant in (*range(CONSTANT_COUNT), "unused"):
                source = source.replace(
                    f"<{constant}>", "2" if constant == changed_constant else "1"
                )
            (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module("user_study").compute_penalty

    yield import_function
    unload_modules()


def test_every_kind_of_reference_changes_the_digest(import_penalty):
    original_digest = compute_fingerprint(import_penalty())
    undetected_constants = [
        i
        for i in range(CONSTANT_COUNT)
        if compute_fingerprint(import_penalty(i)) == original_digest
    ]
    assert undetected_constants == []
    assert compute_fingerprint(import_penalty("unused")) == original_digest


def test_digest_is_the_same_after_use_and_in_a_new_process(import_penalty, tmp_path):
    compute_penalty = import_penalty()
    expected = compute_fingerprint(compute_penalty)
    compute_penalty(1), sys.modules["user_study"].get_cached()
    assert compute_fingerprint(compute_penalty) == expected
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r}); import user_study;"
        "from pyomo_subset.study.identity.fingerprint import compute_fingerprint;"
        "print(compute_fingerprint(user_study.compute_penalty))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "123"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == expected


def test_run_uses_the_callers_value_of_a_module_attribute(import_penalty, tmp_path):
    X, y = make_instance(30, 5, nonzero=2)
    options = {"criteria": [import_penalty()], "methods": "stepwise", "out": tmp_path / "out"}
    first = ps.compare({"small": (X, y)}, **options)
    pd.testing.assert_frame_equal(ps.compare({"small": (X, y)}, **options), first)
    sys.modules["user_config"].WEIGHT = 200
    second = ps.compare({"small": (X, y)}, **options)
    assert first["size"][0] > 0 and second["size"][0] == 0


def test_digest_covers_source_files_of_method_with_custom_preload(import_penalty):
    def compute_run_digest(function):
        method = Method("user", function, preload="user_config:get_offset")
        limits = dict.fromkeys(("time_limit", "hard_limit", "memory_limit", "repeat_for", "tag"))
        return plan_runs({"small": make_instance(30, 5)}, [method], {}, [0], [1], **limits)[0].row[
            "run"
        ]

    function = import_penalty()
    sys.modules["user_config"].WEIGHT = 2  # The run does not see this assignment.
    assert compute_run_digest(function) != compute_run_digest(import_penalty(0))
    assert compute_run_digest(import_penalty()) == compute_run_digest(import_penalty())


def test_each_study_lists_the_files_of_a_library_once(monkeypatch):
    directories = []
    monkeypatch.setattr(libraries, "_list_code_files", lambda path: directories.append(path) or [])
    methods = [Method(name, lambda X, y: np.zeros(1)) for name in "ab"]
    limits = dict.fromkeys(("time_limit", "hard_limit", "memory_limit", "repeat_for", "tag"))
    for _ in range(2):
        plan_runs({"small": make_instance(30, 5)}, methods, {}, [0], [1], **limits)
    libraries.get_library_digest.cache_clear()
    assert directories.count(np.__path__[0]) == 2


def test_environment_variable_that_a_function_names_changes_the_digest(monkeypatch):
    def compute_penalty(size):
        return size * float(os.environ["PENALTY_WEIGHT"])

    monkeypatch.setenv("PENALTY_WEIGHT", "2")
    original_digest = compute_fingerprint(compute_penalty)
    monkeypatch.setenv("UNRELATED", "1")
    assert compute_fingerprint(compute_penalty) == original_digest
    monkeypatch.setenv("PENALTY_WEIGHT", "200")
    assert compute_fingerprint(compute_penalty) != original_digest


def test_large_nullable_integers_have_distinct_digests():
    first, second = (pd.Series([2**60 + offset, None], dtype="Int64") for offset in (0, 1))
    assert compute_fingerprint(first) != compute_fingerprint(second)


def test_digest_of_plain_data_matches_saved_studies():
    """`best` and `beaten` group new runs with saved ones by this digest."""
    data = (np.arange(6.0).reshape(3, 2), np.arange(3.0))
    assert compute_fingerprint(data, {"include": [0], "intercept": True}) == "e89416926cdea86bc1ab"
