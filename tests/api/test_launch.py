"""Arguments, and the launches and modules that are refused."""

import ctypes
import struct
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import warpglass as wg
from tests.snippets import BODY_LINE, kernel_text


class Exporter:
    """Has nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def received(ptx_kernel, declaration, size, argument):
    body = "".join(f"ld.param.u8 %h0, [value+{at}]; st.global.u8 [%data+{at}], %h0;" for at in range(size))
    data = np.zeros(size, np.uint8)
    ptx_kernel(body, params=f".param .u64 data, .param {declaration}")(1, 1, [data, argument])
    return data.tobytes()


@pytest.mark.parametrize(
    ("declaration", "argument", "expected"),
    [
        (".u32 value", -2, struct.pack("i", -2)),
        (".u64 value", 1 << 63, struct.pack("Q", 1 << 63)),
        (".u8 value", True, b"\1"),
        (".f32 value", 3, struct.pack("f", 3)),
        (".b32 value", 0.1, struct.pack("f", 0.1)),
        (".f64 value", 0.1, struct.pack("d", 0.1)),
        (".u32 value", np.float32(2), struct.pack("f", 2)),
        (".b16 value", ml_dtypes.bfloat16(1), b"\x80\x3f"),
        (".u64 value", None, bytes(8)),
        (".align 4 .b8 value[12]", b"twelve bytes", b"twelve bytes"),
        (".align 4 .b8 value[8]", (ctypes.c_int * 2)(1, 2), struct.pack("ii", 1, 2)),
    ],
)
def test_values_pass_as_their_bits(ptx_kernel, declaration, argument, expected):
    assert received(ptx_kernel, declaration, len(expected), argument) == expected


@pytest.mark.parametrize(
    ("declaration", "argument", "message"),
    [
        (".u32 value", 1 << 32, "does not fit"),
        (".u32 value", 1.5, "is a float"),
        (".u32 value", np.int64(1), "has 8 bytes, but the parameter has 4"),
        (".u32 value", np.zeros(1), "pointer"),
        (".b16 value", 1.5, "f16 or bf16"),
        (".u64 value", [1, 2], "no device form"),
        (".u64 value", "text", "no device form"),
        (".u64 value", np.zeros(1, object), "Python objects"),
        (".u64 value", np.zeros(1, ">f4"), "big-endian"),
        (".align 4 .b8 value[12]", b"short", "has 5 bytes"),
    ],
)
def test_a_wrong_argument_is_named(ptx_kernel, declaration, argument, message):
    with pytest.raises(wg.LaunchError, match=rf"argument 1 \(value\): .*{message}"):
        received(ptx_kernel, declaration, 1, argument)


def test_a_message_leaves_out_mangled_names():
    ptx = ".version 8.0\n.target sm_80\n.address_size 64\n.entry _Z4filli(.param .u32 _Z4filli_param_0) { ret; }"
    with pytest.raises(wg.LaunchError, match=r"^cannot launch fill\(int\): argument 0: 1.5 is a float"):
        wg.GPU().load_ptx(ptx)["fill"](1, 1, [1.5])


def test_arrays_of_every_kind_change_in_place(ptx_kernel):
    torch = pytest.importorskip("torch")
    kernel = ptx_kernel("st.global.u32 [%own], 0x3f803f80;")
    halves, plain, tensor = (
        np.zeros(4, ml_dtypes.bfloat16),
        np.zeros(2, np.uint32),
        torch.zeros(6, dtype=torch.bfloat16),
    )
    for array in (halves, Exporter(plain), tensor[2:]):
        kernel(1, 2, [array])
    assert (halves.tolist(), plain.tolist(), tensor.tolist()) == ([1] * 4, [0x3F803F80] * 2, [0, 0, 1, 1, 1, 1])


@pytest.mark.parametrize(
    ("directives", "change", "message"),
    [
        ("", {"args": []}, r"takes 1 arguments \(.u64\), but 0"),
        ("", {"args": np.zeros(1)}, "pass a tuple or a list"),
        ("", {"block": (32, 33)}, "1056 threads, over h100's limit of 1024"),
        ("", {"block": (1, 1, 65)}, "block's z is 65"),
        ("", {"grid": (1, 65536)}, "grid's y is 65536"),
        ("", {"grid": 0}, "1 or more"),
        ("", {"grid": 2.5}, "must be an integer"),
        ("", {"grid": (1, 1, 1, 1)}, "4 dimensions"),
        ("", {"shared_bytes": 232449}, "pass shared_bytes=232448 or less"),
        ("", {"carveout": 101}, "carveout"),
        ("", {"grid": 3, "cluster": 2}, "whole number of clusters"),
        ("", {"grid": 32, "cluster": 32}, "1 to 16"),
        (".maxntid 16", {}, "__launch_bounds__"),
        (".reqntid 64", {}, r"requires a block of \(64, 1, 1\)"),
        (".reqnctapercluster 2", {"grid": 4, "cluster": 4}, "requires a cluster"),
        (".explicitcluster", {}, "pass cluster="),
    ],
)
def test_a_launch_that_the_gpu_would_refuse(ptx_kernel, directives, change, message):
    with pytest.raises(wg.LaunchError, match=message):
        ptx_kernel("", directives=directives)(**{"grid": 1, "block": 32, "args": [np.zeros(1)]} | change)


@pytest.mark.parametrize(
    ("body", "target", "message"),
    [
        ("frobnicate.b32 %r0;", "sm_90", "unknown instruction frobnicate"),
        ("add.fast.s32 %r0, %r0, 1;", "sm_90", "add has no modifier .fast"),
        ("add.s32 %r0, %r0;", "sm_90", "takes 3 operands, not 2"),
        ("add.s32 %r0, %rd0, 1;", "sm_90", "%rd0 is .b64"),
        ("add.s32 1, %r0, 1;", "sm_90", "must be a register"),
        ("add.f32 %r0, %r0, 1;", "sm_90", "write 1.0"),
        ("@%r0 exit;", "sm_90", "pred"),
        ("st.param.u64 [data], %rd0;", "sm_90", "read-only"),
        ("wgmma.fence.sync.aligned;", "sm_90", "use sm_90a"),
        ("elect.sync _|%p0, -1;", "sm_80", "needs sm_90 or later"),
        ("sured.b.add.1d.u32.trap [%rd0, {%r4}], %r0;", "sm_90", "surfaces"),
        ("call cudaLaunchDevice;", "sm_90", "not supported in a kernel"),
        ("call missing;", "sm_90", "declared but not defined"),
        ("cp.async.cg.shared.global [%r0], [%rd0], 8;", "sm_90", "copies 16 bytes"),
    ],
)
def test_a_bad_instruction_is_placed_and_spares_the_other_kernels(gpu, body, target, message):
    others = ".extern .func cudaLaunchDevice(); .extern .func missing(); .entry good() { ret; }"
    module = gpu.load_ptx(kernel_text(body, others, target), "test.ptx")
    with pytest.raises(wg.LoadError, match=f"test.ptx:{BODY_LINE}: .*{message}"):
        module["kernel"](1, 1, [None])
    module["good"](1, 1, [])


def test_a_wrong_target_names_the_mend():
    with pytest.raises(wg.LoadError, match=r"sm_90a does not run on a100.*-arch=sm_80"):
        wg.GPU("a100").load_ptx(kernel_text(""))


@pytest.mark.parametrize(
    ("module", "body", "message"),
    [
        (".shared .b8 big[49153];", "mov.u32 %r0, big;", "static shared memory"),
        (".const .b8 big[65537];", "", "constant variables"),
        ("", ".local .b8 big[600000]; mov.u32 %r0, big;", "local memory"),
    ],
)
def test_sizes_past_the_limits(ptx_kernel, module, body, message):
    with pytest.raises(wg.LoadError, match=message):
        ptx_kernel(body, module=module)


@pytest.mark.parametrize("options", [{"threads": 0}, {"threads": "2"}, {"numerics": "slow"}, {"gpu": "h9000"}])
def test_a_wrong_gpu_setting(options):
    with pytest.raises(wg.Error):
        wg.GPU(**options)


@pytest.mark.parametrize(
    "encode", [lambda t: t.replace("\n", "\r\n").encode("utf-8-sig"), lambda t: t.encode("utf-16")]
)
def test_a_file_saved_on_windows_runs(gpu, tmp_path, encode):
    (tmp_path / "saved.ptx").write_bytes(encode(kernel_text("st.global.u32 [%own], %t; // größe")))
    data = np.zeros(3, np.uint32)
    gpu.load(tmp_path / "saved.ptx")["kernel"](1, 3, [data])
    assert data.tolist() == [0, 1, 2]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_block_of_a_large_grid_runs_once(threads):
    body = """mov.u32 %r0, %ctaid.z; mov.u32 %r1, %ctaid.y; mov.u32 %r2, %ctaid.x; mad.lo.u32 %r0, %r0, 30, %r1;
    mad.lo.u32 %r0, %r0, 100, %r2; mad.wide.u32 %rd0, %r0, 4, %data; red.global.add.u32 [%rd0+4], 1;
    red.global.add.u32 [%data], 1;"""
    data = np.zeros(1 + 21_000, np.uint32)
    wg.GPU(threads=threads).load_ptx(kernel_text(body))["kernel"]((100, 30, 7), 3, [data], cluster=(2, 3))
    assert data.tolist() == [63_000] + [3] * 21_000


@pytest.mark.parametrize("start", ["threading.Thread(target=work).start()", "atexit.register(work)"])
def test_launches_and_profiles_work_after_the_main_thread_has_ended(start):
    script = f"""
import atexit, threading, numpy as np, warpglass as wg
kernel = wg.GPU(threads=2).load_ptx({kernel_text("red.global.add.u32 [%data], 1;")!r})["kernel"]
def work():
    while threading.main_thread().is_alive():
        pass
    kernel(20_000, 32, [data := np.zeros(1, np.uint32)])
    print(data[0], kernel.profile(4, 32, [data]).time_us > 0)
{start}"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("640000 True\n", "")
