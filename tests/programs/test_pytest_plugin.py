"""The plugin takes over its process, so each suite runs in one of its own."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.snippets import kernel_text

RACE = kernel_text(".shared .u32 cell; st.shared.u32 [cell], %t; ld.shared.u32 %r2, [cell]; st.global.u32 [%own], %r2;")
SUITE = f"""
import numpy as np, pytest, warpglass as wg

def launch(threads):
    wg.GPU().load_ptx({RACE!r}, "race.ptx")["kernel"](1, threads, [np.zeros(64, np.uint32)])

@pytest.fixture
def racing():
    launch(64)

def test_race():
    launch(64)

def test_alone():
    launch(1)

def test_fixture(racing):
    pass
"""
ON_DEVICE = """
import pytest, torch, triton, triton.language as tl, warpglass, conftest

@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def fill(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1)

def test_an_overrun_passes_only_as_far_as_allowed():
    x = torch.zeros(60, device="cuda")
    fill[(1,)](x)
    assert x.all()
    with pytest.raises(warpglass.KernelFault, match="pass --warpglass-allow-overrun BYTES"):
        fill[(1,)](torch.zeros(59, device="cuda"))

def test_device():
    assert conftest.CAPABILITY == (8, 0)
    assert triton.runtime.driver.active.get_current_target().arch == 80
    import triton.profiler as proton
    proton.start('unwritten')
"""


@pytest.fixture
def run(tmp_path):
    def run(*options, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "OMP_"))}
        command = [sys.executable, "-m", "pytest", *options]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        return result.returncode, result.stdout + result.stderr

    return run


def test_it_loads_nothing_heavy_unless_asked(run):
    status, output = run(
        test_idle="import sys\n"
        "def test():\n"
        "    assert 'warpglass.programs.pytest_plugin' in sys.modules\n"
        "    assert not {'numpy', 'llvmlite', 'torch', 'warpglass.api'} & set(sys.modules)"
    )
    assert status == 0, output
    assert "warpglass:" not in output


@pytest.mark.skipif(not (find_spec("torch") and find_spec("triton")), reason="needs the triton extra")
def test_conftest_files_find_the_gpu_and_notes_are_shown(run):
    conftest = "import torch\nCAPABILITY = torch.cuda.get_device_capability()"
    options = "--warpglass=a100", "--warpglass-numerics=fast", "--warpglass-allow-overrun=16"
    status, output = run(*options, conftest=conftest, test_it=ON_DEVICE)
    assert status == 0, output
    assert "fast numerics" in output
    assert "warpglass: note: Proton needs a real GPU" in output
    assert "autotuning to the first configuration" in output


def test_findings_fail_their_own_test_under_xdist(run):
    status, output = run("--warpglass-check", "-n", "2", test_it=SUITE)
    assert status == 1
    assert "1 failed, 1 passed, 1 error" in output
    assert "FAILED test_it.py::test_race" in output
    assert "race in kernel" in output
    assert "Launched from test_it.py:5" in output
    assert " findings in 3 launches" in output


def test_a_finding_at_import_is_an_error(run):
    status, output = run("--warpglass-check", test_it=SUITE + "launch(64)")
    assert status == pytest.ExitCode.INTERRUPTED
    assert "ERROR collecting test_it.py" in output
    assert "race in kernel" in output


def test_suppressed_findings_pass(run, tmp_path):
    (tmp_path / "known.toml").write_text('format = 1\n[[suppress]]\nkind = "race"\nreason = "Any value will do."')
    status, output = run("--warpglass-check", "--warpglass-suppress=known.toml", test_it=SUITE)
    assert status == 0, output
    assert "0 findings in 3 launches; " in output


@pytest.mark.parametrize(
    ("option", "message"), [("--warpglass=h1000", "h1000"), ("--warpglass-strict", "add --warpglass-check")]
)
def test_a_wrong_option_is_a_usage_error(run, option, message):
    status, output = run(option)
    assert status == pytest.ExitCode.USAGE_ERROR
    assert message in output
    assert "Traceback" not in output
