"""Files that a released version wrote or accepted still open whole. Each folder here is named for that version."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from warpglass.hardware.catalogue import find_gpu
from warpglass.hardware.platform import find_platform
from warpglass.report.findings.suppressions import read_suppressions
from warpglass.tune import CudaKernel, sweep, tune
from warpglass.tune.sweeps import Journal

STORED = Path(__file__).with_name("0.1.0")


def stated(table, prefix=""):
    for key, entry in table.items():
        if isinstance(entry, dict) and "value" not in entry:
            yield from stated(entry, f"{key}.")
        else:
            value = entry["value"] if isinstance(entry, dict) else entry
            yield prefix + key, tuple(value) if isinstance(value, list) else value


def figures_in(path):
    header = ("format", "name", "title", "capability", "basis", "gpu", "unified", "sources")
    return dict(stated({key: entry for key, entry in tomllib.loads(path.read_text()).items() if key not in header}))


@pytest.mark.parametrize("path", sorted(STORED.glob("gpu-*.toml")), ids=lambda path: path.stem)
def test_a_gpu_keeps_every_figure(path):
    spec, figures = find_gpu(path), figures_in(path)
    assert figures and {key: spec.figure(key) for key in figures} == figures


def test_a_platform_keeps_every_figure_and_its_gpu():
    platform, figures = find_platform(STORED / "platform.toml"), figures_in(STORED / "platform.toml")
    assert figures and {key: platform.figure(key) for key in figures} == figures
    assert platform.gpu.name == "my-h100"


def test_suppressions():
    (entry,) = read_suppressions(str(STORED / "suppressions.toml"))
    assert entry.conditions == {"kind": "race", "file": "kernels/hogwild*.cu", "line": 41, "kernel": "update"}


def test_a_sweep_opens_and_is_added_to(tmp_path):
    """Its results came from another Warpglass, so they are kept but computed again."""
    file = Path(shutil.copy(STORED / "sweep.jsonl", tmp_path))
    outcomes = Journal(file).outcomes.values()
    assert [(each.value, each.error) for each in outcomes] == [(0, None), (1, None), (4, None), (None, "too large")]
    assert sweep(lambda point: -point, [2], save=file, context="squares", workers=0)[0].value == -2
    assert file.read_text().startswith((STORED / "sweep.jsonl").read_text()) and len(Journal(file).outcomes) == 5


def test_a_tuning_journal_opens_and_is_added_to(tmp_path):
    file = Path(shutil.copy(STORED / "tuning.jsonl", tmp_path))
    earlier = [json.loads(line)["value"] for line in file.read_text().splitlines()[1:]]
    assert [each.value for each in Journal(file).outcomes.values()] == earlier
    launch = lambda threads: (1, threads, [np.ones(64, np.float32)])  # noqa: E731
    tuning = tune(
        CudaKernel(STORED / "scale.cu", "scale", launch, params={"threads": [32, 2048]}), save=file, workers=0
    )
    assert tuning.best.settings == {"threads": 32}
    assert file.read_text().startswith((STORED / "tuning.jsonl").read_text()) and len(Journal(file).outcomes) == 4
