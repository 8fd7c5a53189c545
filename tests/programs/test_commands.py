"""Any command, with all its processes."""

import json
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest

from tests.snippets import kernel_text
from warpglass.hardware.catalogue import find_gpu
from warpglass.programs.nvcc import adapted
from warpglass.toolchain import locate

WARPGLASS = [sys.executable, "-m", "warpglass"]
LAUNCH = """
import warpglass as wg
wg.GPU().load_ptx(".version 8.0 .target sm_80 .address_size 64 .entry k() { ret; }")["k"](2, 32, [])
"""
RACE = kernel_text(".shared .u32 cell; st.shared.u32 [cell], %t;")
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs the triton extra")


@pytest.fixture
def run(tmp_path):
    def run(*words, **files):
        for name, text in files.items():
            (tmp_path / name.replace("_", ".")).write_text(text)
        command = [*WARPGLASS, *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)

    return run


def test_every_process_counts_in_one_report(run, tmp_path):
    script = f"{sys.executable} launch.py & {sys.executable} -m launch; wait; exit 7"
    assert run("run", "--json", "out.json", "sh", "-c", script, launch_py=LAUNCH).returncode == 7
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["exit_status"], [each["count"] for each in report["launches"]]) == (7, [2])


@pytest.mark.parametrize(
    "route",
    [
        "{python} -m pytest job.py",
        "{python} -m pytest --warpglass=a100 job.py",
        "{python} -m pytest --warpglass=a100 -n 1 job.py",
        "PYTHONPATH=. {python} -m job fork",
        "env -u PYTHONPATH {python} job.py spawn",
        "{python} job.py forkserver",
    ],
)
def test_a_race_is_found_however_its_process_is_started(run, route):
    job = f"""
import multiprocessing, sys
def test():
    import numpy as np, warpglass as wg
    wg.GPU().load_ptx({RACE!r})["kernel"](1, 64, [np.zeros(64, np.uint32)])
if __name__ == "__main__":
    multiprocessing.get_context(sys.argv[1]).Process(target=test).start()
"""
    done = run("check", "sh", "-c", route.format(python=sys.executable), job_py=job)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "1 finding in 1 launch."), done.stdout + done.stderr


@needs_torch
@pytest.mark.parametrize(("flag", "status", "words"), [("-B", 0, "[2.0]"), ("-I", 1, "leave the flag out")])
def test_torch_has_the_gpu_whatever_pythonpath_is_or_says_why_not(run, flag, status, words):
    script = f"import sys; sys.path = {sys.path}; import torch; print((torch.ones(1, device='cuda') + 1).tolist())"
    done = run("run", "PYTHONPATH=.", sys.executable, flag, "-c", script)
    assert (done.returncode, words in done.stdout + done.stderr) == (status, True), done.stderr


@pytest.mark.parametrize("library", ["libcudart.so.13", "libcuda.so.1", "libcublas.so.13"])
def test_an_executable_gets_our_library_whatever_is_first_in_the_loaders_path(run, library):
    script = f"""
echo 'int other(void) {{ return 0; }}' | cc -xc - -shared -Wl,-soname,{library} -o {library}
echo 'int main(void) {{ return 0; }}' | cc -xc - -L. -Wl,--no-as-needed -l:{library} -o program
LD_LIBRARY_PATH=$PWD LD_TRACE_LOADED_OBJECTS=1 ./program
"""
    (line,) = [line for line in run("run", "sh", "-ec", script).stdout.splitlines() if library in line]
    assert f"/lib/{library}" in line


def test_a_librarys_cubins_are_kept_apart_from_a_real_gpus(run, monkeypatch):
    monkeypatch.delenv("TILELANG_CACHE_DIR", raising=False)
    monkeypatch.setenv("CUPY_CACHE_DIR", "mine")
    done = run("run", "sh", "-c", "echo $TILELANG_CACHE_DIR $CUPY_CACHE_DIR")
    assert done.stdout.endswith("/cubins/tilelang mine\n")


def test_jax_is_told_that_it_has_no_gpu(run, tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/xla_cuda13.py").touch()
    assert "JAX has only the CPU" in run("run", "uses.py", uses_py="import jax_plugins.xla_cuda13").stderr


@pytest.mark.parametrize(
    ("library", "version", "cuda", "message"),
    [
        ("torch", "2.14.0+cpu", None, "is not built for CUDA 13; install the wheel that is"),
        ("torch", "2.9.1", "13.0", "torch 2.9.1 is installed, and Warpglass needs 2.14;"),
        ("triton", "3.2.0", None, "triton 3.2.0 is installed, and Warpglass needs 3.6 to 3.9;"),
    ],
)
def test_a_release_that_cannot_be_adapted_is_refused(run, library, version, cuda, message):
    stand_in = f"__version__ = {version!r}\nclass version: cuda = {cuda!r}"
    done = run("run", "uses.py", uses_py=f"import {library}", **{f"{library}_py": stand_in})
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_any_library_can_open_the_driver(run):
    script = """
import ctypes
driver, name = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(64)
print(driver.cuInit(0), driver.cuDeviceGetName(name, 64, 0), name.value)
"""
    assert run("run", "--gpu", "b200", sys.executable, "-c", script).stdout.startswith("0 0 b'NVIDIA B200")


def test_a_refusal_is_shown_in_place_of_the_exception_that_its_library_raises(run):
    script = """import ctypes, itertools
refused = itertools.starmap(ctypes.CDLL("libcudart.so.13").cudaFreeMipmappedArray, [[0]])
next(map({}.__getitem__, refused))
"""
    done = run("run", "refused.py", refused_py=script)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "cudaFreeMipmappedArray is not supported" in done.stderr and "refused.py:3" in done.stderr


@pytest.mark.skipif(not (locate.find_nvcc() and shutil.which("make")), reason="needs nvcc and make")
def test_a_build_with_nvccs_defaults_runs(run):
    source = """
#include <cstdio>
__global__ void say() { printf("sm_%d\\n", __CUDA_ARCH__ + 0); }
int main() { say<<<1, 1>>>(); return cudaDeviceSynchronize(); }
""".replace("__CUDA_ARCH__ + 0", "\n#ifdef __CUDA_ARCH__\n__CUDA_ARCH__\n#else\n0\n#endif\n")
    makefile = "test:\n\t@nvcc -arch=native say.cu --default-stream per-thread -lcudart_static -o say && ./say\n"
    makefile += f"\t@{locate.find_nvcc()} -arch=sm_75 -L$$CUDA_HOME/lib say.cu -o say && ./say\n"
    done = run("run", "--gpu", "a100", "make", "--no-print-directory", say_cu=source, Makefile=makefile)
    assert (done.returncode, done.stdout) == (0, "sm_800\nsm_750\n"), done.stderr


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ("-gencode arch=compute_90a,code=sm_90a", ["-gencode=arch=compute_90a,code=compute_90a"]),
        ("-gencode=arch=compute_80,code=sm_80", []),
        ("-cubin -arch=sm_90", []),
        ("-dlto -gencode arch=compute_90,code=lto_90", ["-gencode=arch=compute_90,code=compute_90"]),
        ("-fatbin -gencode arch=compute_90,code=lto_90", []),
        ("--options-file flags", ["-gencode=arch=compute_90,code=compute_90"]),
    ],
)
def test_nvcc_keeps_the_ptx_only_of_a_cubin_that_the_gpu_could_run(given, added, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flags").write_text('-I"my headers" -arch sm_90\n')
    words = adapted([*given.split(), "-cudart", "static", "a.cu"], find_gpu("h100"))
    assert [word for word in words if "code=compute" in word or "cudart" in word] == ["-cudart=shared", *added]
    assert "-dlto" not in words


def test_a_signal_reaches_every_process_and_none_is_left():
    script = "setsid sleep 600 & echo $!; (trap '' TERM; exec sleep 600) & echo $!; wait"
    with subprocess.Popen([*WARPGLASS, "run", "sh", "-c", script], stdout=subprocess.PIPE, text=True) as process:
        children = [int(process.stdout.readline()) for _ in range(2)]
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert not any(map(psutil.pid_exists, children))


def test_a_missing_command_is_named(run):
    done = run("run", "no-such-command")
    assert (done.returncode, done.stderr) == (2, "warpglass: cannot run no-such-command: No such file or directory\n")


def test_the_cpu_wheel_gets_one_line_that_says_what_to_install(run, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("class version: cuda = None\n__version__ = '2.14.1+cpu'\n")
    done = run("run", "script.py", script_py="import torch")
    assert done.returncode == 1
    assert done.stderr.splitlines()[1:] == ["  called from script.py:1"]
    assert "pip install --force-reinstall 'torch==2.14.*'" in done.stderr


@needs_torch
def test_shapes_only_keeps_integers_and_touches_no_large_memory(run):
    script = """
import resource, torch
weights = torch.randn(1 << 17, 1 << 16, device="cuda", dtype=torch.bfloat16)
start, end = torch.cuda.Event(True), torch.cuda.Event(True)
start.record()
out = weights[:8192] @ weights.T
end.record()
lengths = (torch.arange(100_000, device="cuda") % 7 == 0).sum().item()
out.sum().item()
for device in ("cpu", "cuda"):
    torch.nn.init.trunc_normal_(torch.full((1 << 20,), 9.0, device=device), std=0.02, a=-0.04, b=0.04)
print(lengths, torch.cuda.max_memory_allocated() >> 30, start.elapsed_time(end), resource.getrusage(0).ru_maxrss >> 20)
"""
    done = run("run", "--shapes-only", "script.py", script_py=script)
    lengths, gibibytes, time_ms, host_gibibytes = map(float, done.stdout.split())
    assert (lengths, gibibytes) == (14286, 18)
    assert host_gibibytes < 2
    assert 2**47 / 989e9 < time_ms < 2**47 / 500e9
    assert "script.py:9 reads values that --shapes-only left out" in done.stderr


@needs_torch
@pytest.mark.parametrize("count", [1 << 10, 1 << 27], ids=["run", "left out"])
def test_shapes_only_finds_stand_ins_that_a_kernels_assertions_accept(run, count):
    script = """
import sys, torch, triton, triton.language as tl

@triton.jit(debug=True)
def unpool(offsets, out, LEAST: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    offset = tl.load(offsets + at)
    tl.device_assert(offset >= LEAST, "in the padding")
    tl.store(out + at + offset - LEAST, 1.0)

count = int(sys.argv[1])
offsets, out = torch.randn(1 << 27, device="cuda")[:count], torch.empty(count, device="cuda")
offsets = (offsets if count > 1024 else torch.randn(1024, 1 << 17, device="cuda").argmax(1)).to(torch.int8)
start, end = torch.cuda.Event(True), torch.cuda.Event(True)
start.record()
unpool[count // 1024,](offsets, out, int(sys.argv[2]))
end.record()
print(start.elapsed_time(end))
"""
    done = run("run", "--shapes-only", "script.py", str(count), "12", script_py=script)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) > 5 * count / 3.35e9
    assert "script.py:16 steers unpool by values that --shapes-only left out" in done.stderr
    assert "in the padding" in run("run", "--shapes-only", "script.py", str(count), "200").stderr


@needs_torch
def test_a_script_may_end_with_a_backward_pass(run):
    script = """
import os, torch
x = torch.ones(8, device="cuda", requires_grad=True)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that torch's thread for the pass is left behind
for _ in range(3):
    x.square().sum().backward()
"""
    assert [run("run", "script.py", script_py=script).returncode for _ in range(3)] == [0, 0, 0]


@needs_torch
def test_a_very_long_run_names_the_flag_before_it_computes():
    script = "import torch; x = torch.empty(1 << 14, 1 << 14, device='cuda'); x @ x"
    command = [*WARPGLASS, "run", sys.executable, "-c", script]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline().endswith("pass --shapes-only\n")
        finally:
            process.terminate()


@needs_torch
def test_shapes_only_gives_true_masks_and_lets_checks_of_stand_ins_pass(run):
    script = """
import torch
torch.set_default_device("cuda")
for mask in (torch.rand(1 << 20) < 0.15, torch.bernoulli(torch.full((256, 512), 0.15)).bool()):
    assert abs(mask.sum().item() / mask.numel() - 0.15) < 0.01
x = torch.ones(1 << 20)
assert len(x[x > 0.5]) == 1 << 20
tall = torch.randn(100_000, 32)
torch.linalg.cholesky(tall.T @ tall)
torch.distributions.Categorical((tall @ torch.randn(32, 18)).softmax(1)).sample()
assert torch.randn(1 << 25).isfinite().all()
left_out = (tall * 2).sum()
for _ in range(1000):
    left_out.item()
"""
    done = run("run", "--shapes-only", "script.py", script_py=script)
    assert done.returncode == 0, done.stderr
    assert not any(f"script.py:{line} " in done.stderr for line in range(8))
    assert "script.py:14 keeps reading stand-ins" in done.stderr
