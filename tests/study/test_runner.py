"""Isolation, saving and resuming, on methods whose behaviour the tests control."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster, get_task_stream

import pyomo_subset as ps
from pyomo_subset.study import Method, make_instance, read_results
from pyomo_subset.study.identity.fingerprint import compute_fingerprint
from tests import truth
from tests.study import mock_methods

X, y = make_instance(30, 5, nonzero=2)
INSTANCES = {"small": (X, y)}


def read_calls(log_path):
    """Return the (seed, process id) of each logged call."""
    lines = log_path.read_text().splitlines(keepends=True) if log_path.exists() else []
    return [tuple(map(int, line.split())) for line in lines if line.endswith("\n")]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_saved_seeds(out):
    return sorted(pd.read_json(out / "runs.jsonl", lines=True)["seed"])


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "calls"


@pytest.fixture
def run_study(tmp_path, log_path):
    """Return a study of four runs, of which the third blocks until `unblock_run` is called."""
    (tmp_path / "calls.block").touch()
    method = Method(
        "log_call", mock_methods.log_call, {"log_path": str(log_path), "blocking_seed": 2}
    )
    return partial(ps.compare, INSTANCES, methods=method, seeds=range(4), out=tmp_path / "out")


def wait_for_blocked_pid(log_path):
    return wait_until(lambda: [pid for seed, pid in read_calls(log_path) if seed == 2])[0]


def unblock_run(log_path):
    os.remove(f"{log_path}.block")


def test_every_failure_is_recorded_as_a_row(log_path):
    hanging_method = Method("hang", mock_methods.block_with_gil, {"log_path": log_path})
    row = ps.compare(INSTANCES, methods=hanging_method, time_limit=1, hard_limit=2).iloc[0]
    assert row.status == "timeout"
    methods = [
        Method("segfault", mock_methods.raise_segfault, {"log_path": log_path}),
        mock_methods.raise_key_error,
        mock_methods.write_large_output,
        mock_methods.select_columns,
    ]
    runs = ps.compare(INSTANCES, methods=methods).set_index("method")
    assert runs["status"].tolist() == ["crashed", "error", "feasible", "feasible"]
    assert "signal 11" in runs.message["segfault"] and "final output" in runs.message["segfault"]
    assert "missing key" in runs.message["raise_key_error"]
    wait_until(lambda: all(has_exited(pid) for _, pid in read_calls(log_path)))
    assert len(read_calls(log_path)) == 4


def test_memory_is_measured_and_limited():
    baseline_memory = ps.compare(INSTANCES, methods=mock_methods.select_columns)["peak_memory"][0]
    row = ps.compare(
        INSTANCES, methods=mock_methods.allocate_memory, memory_limit=baseline_memory + 200
    ).iloc[0]
    assert (
        row.status == "memory_limit"
        and row.peak_memory > baseline_memory + 200
        and row.wall_time < 15
    )


def test_thread_pools_are_limited_to_the_thread_count(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    assert set(ps.compare(INSTANCES, methods=mock_methods.report_thread_counts)["details"][0]) == {
        1
    }


def test_false_optimality_claim_is_flagged_across_studies(tmp_path):
    (min_value, _, optimal_subset), *_, (max_value, _, worst_subset) = (
        truth.enumerate_ranked_subsets(X, y)
    )
    false_optimal = Method(
        "false_optimal", mock_methods.select_columns, {"columns": worst_subset, "status": "optimal"}
    )
    suboptimal = Method("suboptimal", mock_methods.select_columns, {"columns": worst_subset})
    optimal = Method(
        "optimal", mock_methods.select_columns, {"columns": optimal_subset, "status": "optimal"}
    )
    assert not ps.compare(INSTANCES, methods=false_optimal, out=tmp_path)["beaten"][0]
    runs = ps.compare(INSTANCES, methods=[suboptimal, optimal], out=tmp_path)
    assert runs["value"].tolist() == pytest.approx([max_value, min_value])
    assert ps.compare(INSTANCES, methods=false_optimal, out=tmp_path)["beaten"][0]
    saved = read_results(tmp_path)
    assert saved["beaten"].tolist() == [True, False, False]
    assert saved["best"].tolist() == [False, False, True]


def test_invalid_method_result_has_error_status():
    methods = {
        "too large": lambda X, y, **_: {"selected": [0, 1]},
        "unknown": lambda X, y, **_: {"selected": ["x9"]},
        "misspelt": lambda X, y, **_: {"selection": [0]},
        "returns None": lambda X, y, **_: None,
    }
    runs = ps.compare(INSTANCES, methods=methods, sizes=1)
    assert set(runs["status"]) == {"error"}
    for message, cause in zip(
        runs["message"], ["violates", "x9", "selection", "None"], strict=True
    ):
        assert cause in message


def test_repeat_for_uses_the_time_reported_by_the_method():
    row = ps.compare(INSTANCES, methods=lambda X, y, **_: {"time": 0.25}, repeat_for=1).iloc[0]
    assert (row["calls"], row["time"]) == (4, 0.25)


def test_only_unchanged_runs_are_reused(tmp_path, log_path):
    method = Method("log_call", mock_methods.log_call, {"log_path": log_path})
    run_comparison = partial(ps.compare, methods=method, out=tmp_path / "runs.jsonl")
    first = run_comparison(INSTANCES)
    pd.testing.assert_frame_equal(
        run_comparison({"small": (np.asfortranarray(X), y.copy())}), first
    )
    assert len(read_calls(log_path)) == 1
    perturbed_y = y.copy()
    perturbed_y[17] = np.nextafter(y[17], 0)
    assert len(run_comparison({"small": (X, perturbed_y)})) == 1
    changes = [{"criteria": "bic"}, {"time_limit": 9}, {"weights": np.arange(30)}, {"tag": "b"}]
    for change in changes:
        run_comparison(INSTANCES, **change)
    assert len(read_calls(log_path)) == len(read_results(tmp_path)) == 6


def test_fingerprints_distinguish_tables_and_functions():
    def create_closure(k):
        return lambda size: k * size

    def create_table():
        return pd.DataFrame({"a": [1.0, 2.0], "b": ["x", "y"], "c": pd.Categorical([1, 2])})

    def create_values():
        return [
            *(
                create_table(),
                create_table().rename(columns={"a": "z"}),
                create_table().assign(b=["x", "z"]),
            ),
            *(
                create_table().astype({"c": int}),
                create_table()[::-1],
                create_table()[["b", "a", "c"]],
            ),
            *(create_table().assign(c=pd.Categorical([1, 2], categories=[1, 2, 3])), {"a", "b"}),
            *(create_closure(2), create_closure(3), lambda size: 2 * size, lambda size: 3 * size),
            *(
                partial(mock_methods.select_columns, columns=[0]),
                partial(mock_methods.select_columns, columns=[1]),
                1,
                1.0,
            ),
        ]

    digests = [compute_fingerprint(value) for value in create_values()]
    assert len(set(digests)) == len(digests)
    assert digests == [compute_fingerprint(value) for value in create_values()]


def test_truncated_last_line_repeats_only_its_own_run(tmp_path):
    path = tmp_path / "runs.jsonl"
    run_comparison = partial(
        ps.compare, INSTANCES, methods=mock_methods.select_columns, seeds=[0, 1], out=path
    )
    run_comparison()
    first, second = path.read_bytes().splitlines(keepends=True)
    for length in (1, 20, 200, len(second) - 1):
        path.write_bytes(first + second[:length])
        run_comparison()
        assert path.read_bytes().startswith(first) and read_saved_seeds(tmp_path) == [0, 1]


@pytest.mark.parametrize(
    "text", ["a,b\n1,2\n", "notes", '{"a": 1}\n', '{"format": "pyomo_subset.study/9", "run": 1}\n']
)
def test_unrecognized_output_file_is_not_modified(tmp_path, text):
    path = tmp_path / "runs.jsonl"
    path.write_text(text)
    for out in (path, tmp_path):
        with pytest.raises(ValueError, match="another `out`"):
            ps.compare(INSTANCES, methods=mock_methods.select_columns, out=out)
    assert path.read_text() == text and os.listdir(tmp_path) == ["runs.jsonl"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "stepwize"}, "Did you mean 'stepwise'"),
        ({"methods": "dc"}, "pass keep and max_size"),
        ({"methods": [lambda: 1, lambda: 2]}, "Two methods"),
        ({"criterion": "bic"}, "Did you mean 'criteria'"),
        ({"criteria": "aik"}, "Did you mean 'aic'"),
        ({"keep": 0.75}, "requires max_size"),
        ({"seeds": []}, "has no runs"),
        ({"time_limit": None}, "time_limit"),
        ({"hard_limit": 1}, "below time_limit"),
        ({"memory_limit": 4}, "MiB"),
        ({"solvers": "scip", "solver_options": {"limits/gap": 0}}, "each solver"),
        ({"solvers": {"a": {"solver": "scip", "options": {}}}}, "solver_options"),
        ({"solvers": {"a": {"formulation": "log"}}}, "needs a solver"),
        ({"solvers": [{"highs": "scip"}, "highs"]}, "Two methods"),
        ({"permutations": 0}, "permutations"),
        ({"node_limit": 0}, "node_limit"),
        ({"model_format": "lp"}, "requires out"),
        ({"standardize": False}, "standardize"),
        ({"out": "results.csv"}, "JSON Lines"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ps.compare(INSTANCES, **{"methods": mock_methods.select_columns} | options)


def test_credentials_are_not_saved():
    options = {"solver_options": {"WLSSecret": "hunter2", "MIPFocus": 1}}
    saved = json.dumps(
        ps.compare(INSTANCES, methods=Method("a", mock_methods.select_columns, options))["options"][
            0
        ]
    )
    assert "hunter2" not in saved and "MIPFocus" in saved


def test_lost_runs_are_not_saved(tmp_path):
    class FailingExecutor(Executor):
        def submit(self, *_):
            future = Future()
            future.set_exception(ConnectionError("the cluster is unreachable"))
            return future

    run_comparison = partial(
        ps.compare, INSTANCES, methods=mock_methods.select_columns, out=tmp_path
    )
    with pytest.warns(UserWarning, match="0 of 1 runs"):
        assert run_comparison(executor=FailingExecutor())["status"].tolist() == ["lost"]
    assert run_comparison()["status"].tolist() == ["feasible"]


def test_killed_run_is_reused_until_retry(run_study, log_path, tmp_path):
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_study)
        run_pid = wait_for_blocked_pid(log_path)
        with pytest.raises(ValueError, match="Another study"):
            run_study()
        os.kill(run_pid, signal.SIGKILL)
        assert future.result()["status"].tolist() == ["feasible"] * 2 + ["crashed", "feasible"]
    unblock_run(log_path)
    assert run_study()["status"][2] == "crashed"
    assert set(run_study(retry=True)["status"]) == {"feasible"}
    assert [seed for seed, _ in read_calls(log_path)] == [0, 1, 2, 3, 2]
    assert read_saved_seeds(tmp_path / "out") == [0, 1, 2, 3]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_killed_study_resumes_and_leaks_no_process(run_study, log_path, tmp_path, signal_number):
    script = """if True:
        import signal, sys
        from concurrent.futures import ThreadPoolExecutor
        from tests.study.mock_methods import log_call
        from pyomo_subset.study import Method, compare, make_instance
        signal.signal(signal.SIGINT, signal.default_int_handler)
        method = Method("log_call", log_call, {"log_path": sys.argv[1], "blocking_seed": 2})
        data = {"small": make_instance(30, 5, nonzero=2)}
        with ThreadPoolExecutor(1) as pool:
            runs = compare(data, methods=method, seeds=range(4), out=sys.argv[2], executor=pool)
        print(len(runs))
    """
    command = [sys.executable, "-W", "ignore", "-c", script, log_path, tmp_path / "out"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        wait_for_blocked_pid(log_path)
        wait_until(lambda: len(read_results(tmp_path / "out")) == 2)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal_number)
        assert process.stdout.read() == (b"2\n" if signal_number == signal.SIGINT else b"")
    wait_until(lambda: all(has_exited(descendant.pid) for descendant in descendants))
    assert read_saved_seeds(tmp_path / "out") == [0, 1]
    unblock_run(log_path)
    assert set(run_study()["status"]) == {"feasible"}
    assert [seed for seed, _ in read_calls(log_path)] == [0, 1, 2, 2, 3]
    assert read_saved_seeds(tmp_path / "out") == [0, 1, 2, 3]


def test_killing_the_supervisor_terminates_its_run(run_study, log_path):
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_study, seeds=[2])
        run_pid = wait_for_blocked_pid(log_path)
        psutil.Process(run_pid).parent().kill()
        assert future.result()["status"].tolist() == ["crashed"]
    wait_until(lambda: has_exited(run_pid))


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_cluster_listens_on_loopback_only(client):
    processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
    sockets = [socket for process in processes for socket in process.net_connections()]
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}


def test_two_workers_prove_the_same_optimum_as_one_process(client):
    X, y = make_instance(120, 52, correlation=0.8, snr=2, seed=3)
    serial_fit = ps.best_subset(X, y, threads=1)
    with get_task_stream(client) as stream:
        distributed_fit = ps.best_subset(
            X, y, strengthen=False, executor=client.get_executor(pure=False)
        )
    assert (distributed_fit.status, distributed_fit.selected) == ("optimal", serial_fit.selected)
    assert distributed_fit.value == pytest.approx(serial_fit.value) and distributed_fit.gap == 0
    assert len({task["worker"] for task in stream.data}) == 2


def test_run_is_rescheduled_after_dask_worker_is_killed(run_study, log_path, tmp_path, client):
    worker_pids = set(client.run(os.getpid).values())
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_study, executor=client)
        run_pid = wait_for_blocked_pid(log_path)
        (worker_pid,) = worker_pids & {parent.pid for parent in psutil.Process(run_pid).parents()}
        os.kill(worker_pid, signal.SIGKILL)
        wait_until(lambda: has_exited(run_pid))
        unblock_run(log_path)
        assert set(future.result()["status"]) == {"feasible"}
    call_count = len(read_calls(log_path))
    assert (
        len(run_study(executor=client.get_executor())) == 4
        and len(read_calls(log_path)) == call_count
    )
    assert read_saved_seeds(tmp_path / "out") == [0, 1, 2, 3]


def test_garbage_collector_is_enabled_in_runs():
    method = Method("collector", lambda *_, **__: {"message": str(gc.isenabled())})
    assert ps.compare(INSTANCES, methods=[method])["message"].tolist() == ["True"]
