"""Every input to a parser of ours gets a result or one of our own errors, in bounded resources.

The examples are fixed. For a long run with new ones, set `PYOMO_SUBSET_FUZZ_EXAMPLES` to the count
for each test, and add `--hypothesis-show-statistics` to see the outcomes.
"""

import contextlib
import copy
import dis
import gzip
import json
import os
import signal

import numpy as np
import pandas as pd
import psutil
import pytest

import pyomo_subset as ps
from pyomo_subset.cli.input.reader import ExpectedColumns, read_table
from pyomo_subset.data.dataset import load_dataset
from pyomo_subset.results.storage.schema import decode_schema, encode_schema
from pyomo_subset.study import read_linereg, read_results
from tests.data.test_saving import STORED_PATH, generate_stored_table, write_signed
from tests.study.identity.test_released import SAVED_ROWS, FailingExecutor
from tests.study.released_study import INSTANCES
from tests.study.released_study import OPTIONS as STUDY_OPTIONS

resource = pytest.importorskip("resource")
hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

LONG_RUN_EXAMPLES = int(os.environ.get("PYOMO_SUBSET_FUZZ_EXAMPLES", "0"))
MAX_CPU_SECONDS, MAX_ADDED_BYTES = 20, 2**31
fuzz_settings = hypothesis.settings(
    max_examples=LONG_RUN_EXAMPLES or 30,
    derandomize=not LONG_RUN_EXAMPLES,
    database=None,
    deadline=None,
    phases=["explicit", "generate"],
    suppress_health_check=list(hypothesis.HealthCheck),
)
pytestmark = pytest.mark.filterwarnings("ignore")


@contextlib.contextmanager
def expect_result_or_own_error():
    """Fail unless the block ends, or a `raise` in this package rejects its input."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("CPU time limit exceeded"))
    if limits[0] == resource.RLIM_INFINITY:
        max_bytes = psutil.Process().memory_info().vms + MAX_ADDED_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS)
    try:
        yield
        hypothesis.event("result")
    except (ValueError, TypeError) as error:
        last = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        frame = last.tb_frame
        is_raise = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
        is_own = is_raise and frame.f_globals["__name__"].startswith("pyomo_subset.")
        if not is_own or isinstance(error.__context__, MemoryError):
            raise
        hypothesis.event("own error")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def choose_word(words):
    return st.sampled_from(words.split())


def fill_template(templates, *parts):
    return st.builds(str.format, st.sampled_from(templates), *parts)


@st.composite
def splice(draw, texts, insertions):
    """Draw a text, and replace up to two short parts of it."""
    text = draw(texts)
    for _ in range(draw(st.sampled_from([0, 0, 1, 2]))):
        start = draw(st.integers(0, len(text)))
        text = text[:start] + draw(insertions) + text[start + draw(st.integers(0, 3)) :]
    return text


TABLE = generate_stored_table().assign(**{"a b": 2**70, "flag": [True, False] * 12})
NAMES = choose_word("x z g flag x z") | st.sampled_from(["`a b`", "Q('x')", "y"])
CONSTANTS = choose_word(
    "0 1 2 3 4 5 -1 0.5 100 1e308 1e999 -1e999 1j 'a' 'clip' 'na' 'zero' 'center' TRUE None [] "
    "c(3,9) [5,5] [[1,2]] ['a'] [None] [1e999] Treatment('b') contr.treatment(9) b'' ..."
) | st.just("9" * 400)
KEYWORDS = choose_word(
    "df= knots= degree= raw= ref= levels= intercept= Boundary.knots= extrapolation= constraints= "
    "lower_bound= upper_bound= include_intercept= cyclic= _state= x= * **"
) | st.just("")
OPTIONS = st.lists(fill_template([", {}{}"], KEYWORDS, CONSTANTS), max_size=2).map("".join)
OPERANDS = st.recursive(
    NAMES | NAMES | CONSTANTS,
    lambda inner: (
        fill_template(["({} {} {})"], inner, choose_word("+ - * / // % ^ == != <"), inner)
        | fill_template(["{}({})"], choose_word("log exp center scale floor I - minimum"), inner)
    ),
    max_leaves=4,
)
VARIABLES = (
    NAMES
    | fill_template(["I({})", "{{{}}}", "C({})", "offset({})", "ns({}, 2)"], OPERANDS)
    | fill_template(
        ["{}({}{})"], choose_word("poly bs ns cr cc C factor relevel"), NAMES | OPERANDS, OPTIONS
    )
)
TERMS = st.recursive(
    VARIABLES | VARIABLES | choose_word(". 0 1 2"),
    lambda inner: fill_template(
        ["{} {} {}", "({} {} {})"], inner, choose_word("+ + + - : * / ** %in% | ~"), inner
    ),
    max_leaves=4,
)
FORMULAS = splice(
    fill_template(["y ~ {1}", "y ~ {1}", "y ~ {1}", "{0} ~ {1}"], VARIABLES, TERMS),
    choose_word("( ) [ ] { } ` ' \" ~ , % \\ ² = \0") | st.text(max_size=2),
)


@fuzz_settings
@hypothesis.example("y ~ " + "\\'" * 45_000, "whole")
@hypothesis.example("y ~ I(x + 0x" + "f" * 9000 + ")", "whole")
@hypothesis.example("y ~ I(log(" + "9" * 400 + " + `a b`))", "whole")
@hypothesis.example("y ~ (\xa0]'x') ~ y)", "whole")
@hypothesis.example("y ~ minimum(x)", "whole")
@hypothesis.example("y ~ C(y / y)", "whole")
@hypothesis.example("y ~ I(scale(1 / x) > 0)", "whole")
@hypothesis.given(FORMULAS, st.sampled_from(["whole", "levels"]))
def test_formula(formula, factors):
    family = "poisson" if "offset" in formula else None
    with expect_result_or_own_error():
        dataset = load_dataset(formula, TABLE, factors=factors, family=family)
        text = json.dumps(encode_schema(dataset.schema), allow_nan=False)
        try:
            schema = decode_schema(json.loads(text))
            rows = schema.encode_rows(TABLE, np.arange(len(schema.columns)))
        except ValueError as error:
            raise AssertionError("An accepted formula must load and encode its rows.") from error
        np.testing.assert_array_equal(rows, dataset.X)


CELLS = (
    st.integers(-9, 99).map(str)
    | choose_word("a b c d Total NA - . 1.5 1,5 1.234,5 $3 (4.5) 2024 1e999 nan inf TRUE ² ٣ 1_2")
    | st.sampled_from(["", " ", "9" * 30, "9" * 400, '"a\nb"', "1 000", "5.", "--$1", "\0"])
)
TABLE_TEXTS = st.builds(
    lambda header, rows, delimiter, newline: newline.join(map(delimiter.join, [header, *rows])),
    st.sampled_from([["a", "b", "c"], ["", "a", "b"], ["a", "b"], ["a"], ["a", "a", ""]]),
    st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=7),
    st.sampled_from(",;\t| "),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
READ_OPTIONS = st.lists(
    st.sampled_from(
        [
            *({name: line} for name in ("header_row", "data_row") for line in (-1, 1, 2, 3, 99)),
            *({name: mark} for name in ("delimiter", "quote", "escape") for mark in ',"\n '),
            *({"encoding": name} for name in ("utf-16", "latin-1", "hex", "\0")),
            *({"missing": [text]} for text in ("", "-9", "5.", "1,5")),
            *({"decimal": mark} for mark in ".,"),
            {"expected": ExpectedColumns(("a",), {"a": ("01",)})},
        ]
    ),
    max_size=2,
).map(lambda items: {name: value for item in items for name, value in item.items()})


@fuzz_settings
@hypothesis.example(text=",a,b\n1,2,3\n" + "9" * 5000 + ",3,4\n", suffix=".csv", options={})
@hypothesis.given(
    splice(TABLE_TEXTS, choose_word("\" ' , ; \\") | st.text(max_size=2) | st.just("\n")),
    st.sampled_from([".csv"] * 12 + [".gz", ".zip", ".xlsx", ".parquet"]),
    READ_OPTIONS,
)
def test_table_file(tmp_path, text, suffix, options):
    path = tmp_path / f"table{suffix}"
    path.write_bytes(gzip.compress(text.encode())[:80] if suffix == ".gz" else text.encode())
    with expect_result_or_own_error():
        assert isinstance(read_table(path, **options).frame, pd.DataFrame)


@fuzz_settings
@hypothesis.given(splice(st.just("# c\n2 2 1\n10 1 2\n20 3 4\n"), CELLS | st.text(max_size=2)))
def test_linereg_file(tmp_path, text):
    (tmp_path / "data.linereg").write_bytes(text.encode())
    with expect_result_or_own_error():
        X, y = read_linereg(tmp_path / "data.linereg")
        assert X.shape[0] == len(y) > 0


JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 2, 0.5, 1e308, 10**12, 10**400, "", "x", "nan", "max"]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(choose_word("float tuple timestamp decimal x"), inner, max_size=1)
    ),
    max_leaves=5,
)


def list_entries(container):
    """Return each nested `(container, key)`."""
    keys = container if isinstance(container, dict) else range(len(container))
    children = (container[key] for key in keys if isinstance(container[key], dict | list))
    return [(container, key) for key in keys] + [e for c in children for e in list_entries(c)]


@st.composite
def mutate(draw, value):
    """Draw a copy of the JSON `value` with up to two entries replaced or deleted."""
    value = copy.deepcopy(value)
    for _ in range(draw(st.integers(1, 2))):
        container, key = draw(st.sampled_from(list_entries(value)))
        if draw(st.integers(0, 4)):
            container[key] = draw(JSON_VALUES)
        else:
            del container[key]
    return value


STORED_CONTENT = json.loads(STORED_PATH.read_text())["fit"]
SUBCLASS_FIELDS = {
    "family": "binomial",
    "separation": {"direction": [1.0] * 10, "is_infinite": [True] * 10, "is_unique": False},
    "kept": {"count": 3, "bits": "wA=="},
    "outliers": [{"date": "2024-01-01"}],
    "trimmed_levels": [["g", ["a"]]],
    "history": [2.0, 1.0],
    "converged": True,
    "rho": 1.0,
}


@fuzz_settings
@hypothesis.given(mutate(STORED_CONTENT | SUBCLASS_FIELDS), choose_word("Fit GLMFit DCFit"))
def test_saved_fit(tmp_path, content, fit_type):
    # A valid checksum lets the damage reach the decoders.
    write_signed(tmp_path / "fit.json", content | {"type": fit_type})
    with expect_result_or_own_error():
        fit = ps.load_fit(tmp_path / "fit.json")
        assert str(fit)
        assert fit.to_dict()
        assert fit.predict(TABLE).shape == (len(TABLE),)
        assert isinstance(fit.expression(TABLE.iloc[3]), float)


TRACE = {"time": [0.1, 0.2], "incumbent": [9.0, 8.0], "bound": [1.0, 8.0], "nodes": [1, 3]}
STUDY_ROWS = [
    SAVED_ROWS[0],
    SAVED_ROWS[1] | {"permutation": 0, "sense": None, "log_file": "a.log", "trace": TRACE},
]


@fuzz_settings
@hypothesis.example(text="[" * 5000 + "\n")
@hypothesis.example(text=json.dumps(SAVED_ROWS[0] | {"run": []}) + "\n")
@hypothesis.example(text=json.dumps(SAVED_ROWS[0] | {"value": {}}) + "\n")
@hypothesis.given(
    splice(
        mutate(STUDY_ROWS).map(lambda rows: "".join(json.dumps(row) + "\n" for row in rows)),
        st.sampled_from(["", "9", "\n", "[" * 5000]),
    )
)
def test_saved_study(tmp_path, text):
    (tmp_path / "runs.jsonl").write_text(text)
    with expect_result_or_own_error():
        assert isinstance(read_results(tmp_path), pd.DataFrame)


@pytest.mark.parametrize("damage", [{"value": {}}, {"versions": 3}, {"problem": []}])
def test_resuming_a_malformed_study_is_refused(tmp_path, damage):
    (tmp_path / "runs.jsonl").write_text(json.dumps(SAVED_ROWS[0] | damage) + "\n")
    with pytest.raises(ValueError, match="has a run with a malformed value"):
        ps.compare(INSTANCES, out=tmp_path, executor=FailingExecutor(), **STUDY_OPTIONS)
