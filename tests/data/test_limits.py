"""Input that exceeds a size limit is rejected quickly, in a process with a memory limit."""

import json
import subprocess
import sys

import pytest

resource = pytest.importorskip("resource")

SCRIPT = """
import json, resource, time
import formulaic, numpy as np, pandas as pd, psutil, scipy.sparse
from pyomo_subset.problem.problem import load_inputs

rng = np.random.default_rng(0)
wide = pd.DataFrame(rng.random((50, 300))).add_prefix("x").assign(y=1.0)
n = 1_000_000
tall = pd.DataFrame({"y": rng.random(n), "a": np.arange(n) % 1500, "b": np.arange(n) % 90})
text = pd.DataFrame({"y": tall.y[:200_000], "id": [f"id{i}" for i in range(200_000)]})
names = [f"x{j}" for j in range(300)]
cases = {
    "columns": (np.zeros((5, 200_000)), np.zeros(5), {}),
    "sparse": (scipy.sparse.eye_array(n, 5000, format="csr"), tall.y, {}),
    "identifier": (text, "y", {}),
    "declared levels": (text, "y", {"categorical": "id"}),
    "levels in a formula": ("a ~ C(y)", tall, {}),
    "cells": (tall, "y", {"categorical": "a"}),
    "crossed factors": ("y ~ C(a) * C(b)", tall, {}),
    "power": ("y ~ .**3", wide, {}),
    "huge power": (f"y ~ ({'+'.join(names[:40])})**999999999999", wide, {}),
    "chain": ("y ~ " + "*".join(names[:60]), wide, {}),
    "repeats": ("y ~ ({0})**13 : ({0})**13".format("+".join(names[:13])), wide, {}),
    "basis": ("y ~ bs(a, df=100000)", tall, {}),
    "bases": ("y ~ " + "+".join(f"poly(a + {j}, 90)" for j in range(200)), tall, {}),
    "transforms": ("y ~ " + "+".join(f"I(a + {j})" for j in range(2000)), tall, {}),
    "length": ("y ~ " + "x1 + " * 1_000_000 + "x2", wide, {}),
}
memory_limit = psutil.Process().memory_info().vms + 300 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
outcomes = {}
for name, (X, y, options) in cases.items():
    start, message = time.process_time(), "accepted"
    try:
        load_inputs(X, y, options)
    except (ValueError, MemoryError) as error:
        message = str(error)
    outcomes[name] = message, time.process_time() - start
print(json.dumps(outcomes))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
def test_oversized_input_is_rejected_within_one_second():
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=90
    )
    assert process.returncode == 0, process.stderr
    for name, (message, seconds) in json.loads(process.stdout).items():
        assert ("identifier" if name == "identifier" else "limit") in message, name
        assert seconds < 1, name
