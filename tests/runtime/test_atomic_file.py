"""A failed write leaves the user's file, and its directory, as they were."""

import contextlib
import os
import stat

import pytest

import pyomo_subset as ps
from pyomo_subset.runtime.atomic_file import write_atomically
from pyomo_subset.solving import export
from pyomo_subset.study.store import load_rows, open_store
from tests.solving.support import build_loss_model
from tests.truth import generate_problem

resource = pytest.importorskip("resource")


@contextlib.contextmanager
def expect_write_failure(directory, max_bytes):
    """Limit the size of files, and check that the block fails without changing `directory`."""
    expected = {path: path.read_bytes() for path in directory.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in directory.iterdir()} == expected


@pytest.mark.parametrize("name", ["existing.nl", "new.nl"])
def test_failed_export_changes_nothing(tmp_path, name):
    model = build_loss_model(ps.criterion_block(*generate_problem(1)))
    export(model, tmp_path / "existing.nl")
    with expect_write_failure(tmp_path, 500):
        export(model, tmp_path / name, overwrite=True)


def test_failed_plot_keeps_existing_image(tmp_path):
    from matplotlib.figure import Figure

    from pyomo_subset import plots

    ax = Figure().add_subplot()
    plots.save(ax, tmp_path / "plot.PNG")
    assert (tmp_path / "plot.PNG").read_bytes().startswith(b"\x89PNG")
    with expect_write_failure(tmp_path, 500):
        plots.save(ax, tmp_path / "plot.PNG")


@pytest.mark.parametrize("run", ["saved", "new"])
def test_failed_retry_or_append_changes_nothing(tmp_path, run):
    with open_store(tmp_path) as store:
        store.add_row({"run": "saved"})
        with expect_write_failure(tmp_path, 500):
            store.add_row({"run": run, "message": "x" * 1000})
        assert store.rows == {"saved": {"run": "saved"}}
        store.add_row({"run": "next"})
    assert list(load_rows(tmp_path / "runs.jsonl")[0]) == ["saved", "next"]


def test_open_store_removes_only_its_own_partial_files(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *_: None)
        patch.setattr("pathlib.Path.unlink", lambda _: None)
        write_atomically(tmp_path / "other.jsonl", b"other")
        write_atomically(tmp_path / "runs.jsonl", b"runs")
    with open_store(tmp_path):
        assert [path.read_bytes() for path in tmp_path.glob("*.partial")] == [b"other"]


def test_replacement_keeps_symlink_and_mode(tmp_path):
    target, link = tmp_path / ("x" * 255), tmp_path / "link"
    target.write_bytes(b"old")
    target.chmod(0o640)
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


def test_new_file_has_default_mode(tmp_path):
    (tmp_path / "plain").write_bytes(b"")
    write_atomically(tmp_path / "atomic", b"")
    assert (tmp_path / "atomic").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write to any file.
    with pytest.raises(PermissionError, match=str(path)):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_named_pipe_is_written_directly(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(tmp_path / "pipe", b"model")
        assert reader.read() == b"model"
