"""The sweep runner, through kills and damage. Functions are nested, so that they travel by value."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

import warpglass as wg
from warpglass.tune import sweep, sweeps


def values(outcomes):
    return [outcome.value for outcome in outcomes]


def saved_points(file):
    return sorted(json.loads(line)["point"] for line in file.read_text().splitlines()[1:])


def test_points_are_spread_over_processes_and_come_back_in_order(tmp_path, capfd):
    def meet(point):
        print("chatter")
        (tmp_path / str(os.getpid())).touch()
        while len(os.listdir(tmp_path)) < 2:
            time.sleep(0.01)
        return (point, os.getpid())

    results = values(sweep(meet, [3, 1, 2, 1], workers=2))
    assert [point for point, _ in results] == [3, 1, 2, 1]
    assert len({pid for _, pid in results} - {os.getpid()}) == 2
    assert capfd.readouterr().out == ""


def test_an_expected_error_is_saved_and_a_crash_is_not(tmp_path):
    def function(point):
        if point == "refused":
            raise wg.Error("too large")
        if point == "fatal" or (point == "unlucky" and not (tmp_path / "died").exists()):
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {}[point] if point == "bug" else point

    points, file = ["unlucky", "refused", "fatal", "bug", "fine"], tmp_path / "sweep.jsonl"
    outcomes = sweep(function, points, save=file, workers=1)
    assert values(outcomes) == ["unlucky", None, None, None, "fine"]
    assert [each.error for each in outcomes[1:4]] == [
        "too large",
        "its process ended by signal 9, 3 times",
        "KeyError: 'bug'",
    ]
    again = sweep(str.upper, points, save=file, workers=0)
    assert values(again) == ["unlucky", None, "FATAL", "BUG", "fine"]
    assert [each.resumed for each in again] == [True, True, False, False, True]


def test_a_killed_sweep_resumes_and_leaves_no_process(tmp_path):
    script = """
import os, sys, time
from warpglass.tune import sweep
def function(point):
    if point == 3:
        print(os.getpid(), flush=True)
        time.sleep(600)
    return point
def progress(done, total):
    if done == 3:
        print("saved", file=sys.stderr, flush=True)
sweep(function, range(6), save=sys.argv[1], workers=1, progress=progress)
"""
    file = tmp_path / "sweep.jsonl"
    with subprocess.Popen([sys.executable, "-c", script, file], stderr=subprocess.PIPE) as process:
        assert process.stderr.readline() and process.stderr.readline()
        process.kill()
        process.communicate(timeout=60)  # the worker holds this pipe open for as long as it lives
    assert values(sweep(lambda point: -point, range(6), save=file, workers=0)) == [0, 1, 2, -3, -4, -5]


def test_a_file_cut_anywhere_resumes(tmp_path):
    file = tmp_path / "sweep.jsonl"
    sweep(lambda point: "old", [0, 1], save=file, workers=0)
    whole = file.read_bytes()
    for length in range(len(whole) + 1):
        file.write_bytes(whole[:length])
        kept = max(whole[:length].count(b"}") - 1, 0)
        expected = ["old"] * kept + ["new"] * (2 - kept)
        assert values(sweep(lambda point: "new", [0, 1], save=file, workers=0)) == expected
        assert values(sweep(lambda point: "newer", [0, 1], save=file, workers=0)) == expected


def test_another_context_or_warpglass_or_fresh_computes_again(tmp_path, monkeypatch):
    def run(value, **options):
        return sweep(lambda point: value, [0], save=tmp_path / "sweep.jsonl", workers=0, **options)[0].value

    assert [run(1, context="a"), run(2, context="b"), run(3, context="a")] == [1, 2, 1]
    assert [run(4, context="a", fresh=True), run(5, context="a")] == [4, 4]
    monkeypatch.setattr("warpglass.tune.sweeps.package_digest", lambda: "another")
    assert run(6, context="a") == 6


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"import torch\n", "not a saved sweep"), (b'{"format": "warpglass-sweep", "version": 2}\n', "version 2")],
)
def test_a_foreign_file_is_left_alone(tmp_path, content, message):
    (file := tmp_path / "file").write_bytes(content)
    with pytest.raises(wg.Error, match=message):
        sweep(abs, [1], save=file, workers=0)
    assert file.read_bytes() == content


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        ([1], {"workers": -1}, "0 or more"),
        ([1], {"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "not both"),
        ([1], {"scheduler": ""}, "an address"),
        ([1], {"save": "."}, "cannot write"),
        ([{1}], {}, "JSON"),
    ],
)
def test_a_wrong_call_is_named(points, options, message):
    with pytest.raises(wg.Error, match=message):
        sweep(abs, points, **options)


def test_an_absent_scheduler_is_named(monkeypatch):
    monkeypatch.setattr(sweeps, "CONNECT_SECONDS", 0.3)
    with socket.socket() as deaf, pytest.raises(wg.Error, match="cannot reach a Dask scheduler"):
        deaf.bind(("127.0.0.1", 0))
        sweep(abs, [1], scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")


def test_a_cluster_loses_nothing_when_its_workers_die(dask_cluster, tmp_path, monkeypatch, capfd):
    victim, survivor = dask_cluster.workers
    doomed, file = victim.pid, tmp_path / "sweep.jsonl"

    def function(point):
        """The victim finishes one point, and dies in its second. The survivor waits for that."""
        if os.getpid() == doomed:
            if (tmp_path / "first").exists():
                (tmp_path / "second").touch()
                os.kill(doomed, signal.SIGKILL)
            (tmp_path / "first").touch()
        else:
            while not (tmp_path / "second").exists():
                time.sleep(0.01)
        return point * point

    outcomes = sweep(function, range(20), save=file, scheduler=dask_cluster.address)
    assert victim.wait() == -signal.SIGKILL
    assert values(outcomes) == [point * point for point in range(20)]
    assert saved_points(file) == list(range(20))

    with monkeypatch.context() as patch, pytest.raises(wg.Error, match="another version of Warpglass"):
        patch.setattr(sweeps, "package_digest", lambda: "another")
        sweep(abs, [1], scheduler=dask_cluster.address)

    survivor.kill()
    survivor.wait()
    monkeypatch.setattr(sweeps, "WORKERLESS_SECONDS", 0)
    with pytest.raises(wg.Error, match="no worker"):
        sweep(function, range(21), save=file, scheduler=dask_cluster.address)
    assert saved_points(file) == list(range(20))

    def has_workers_until_the_scheduler_dies(client, address):
        dask_cluster.scheduler.kill()
        dask_cluster.scheduler.wait()
        return has_workers(client, address)

    has_workers = sweeps._has_workers
    monkeypatch.setattr(sweeps, "_has_workers", has_workers_until_the_scheduler_dies)
    with pytest.raises(wg.Error, match="is gone"):
        sweep(function, range(21), save=file, scheduler=dask_cluster.address)
    assert "Traceback" not in capfd.readouterr().err
