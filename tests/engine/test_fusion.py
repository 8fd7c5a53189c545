"""Fused handlers give what the plain ones give, and leave to them what they cannot prove."""

import random

import numpy as np
import pytest

import warpglass as wg
from tests.recordings import launch, sample
from tests.snippets import kernel_text
from warpglass.engine.native.divergence import handler

WORDS = 1 << 12


@pytest.fixture
def fusion(monkeypatch):
    return lambda setting: monkeypatch.setenv("WARPGLASS_FUSION", setting)


@pytest.mark.parametrize("case", sample.every(13), ids=sample.name)
def test_recordings_give_the_same_bits(fusion, case):
    results = []
    for setting in ("never", "always"):
        fusion(setting)
        buffers = launch.run(case, wg.GPU(case.spec.get("gpu", "h100"), threads=1))
        results.append({name: buffers[name].tobytes() for name in case.spec["outputs"]})
    assert results[0] == results[1]


def random_body(choose):
    """Arithmetic on thread indices, and accesses at addresses made from it: some regular, some guarded."""

    def register():
        return f"%r{choose.randrange(5)}"

    def source():
        return choose.choice([register(), register(), str(choose.choice([1, 2, 4, 32, -1, -8]))])

    lines = ["mov.u32 %r0, %tid.x; mov.u32 %r1, %tid.y; mov.u32 %r2, %ctaid.x; mov.u32 %r3, 3; mov.u32 %r4, %laneid;"]
    lines.append(f"setp.lt.u32 %p0, %t, {choose.randrange(4, 40)}; mov.u32 %r5, 0; mov.u32 %r6, 0; AGAIN:")
    for _ in range(25):
        guard, kind = choose.choice(["", "", "", "@%p0 ", "@!%p0 "]), choose.random()
        if kind < 0.2:
            operation = choose.choice(["and.b32", "or.b32", "xor.b32", "shr.u32", "shr.s32", "bfe.u32"])
            operand = choose.choice([register(), 2, 3, 5, 7, 31, 96, -8])
            lines.append(f"{operation} {register()}, {register()}, {operand}{', 4' * ('bfe' in operation)};")
        elif kind < 0.23:
            lines.append("activemask.b32 %r8; vote.sync.ballot.b32 %r7, %p0, %r8; xor.b32 %r5, %r5, %r7;")
        elif kind < 0.27:
            lines.append(
                f"{guard}bra SKIP{len(lines)}; add.u32 %r5, %r5, {register()}; shl.b32 %r3, %r4, 1; SKIP{len(lines)}:"
            )
        elif kind < 0.65:
            operation = choose.choice(["add.s32", "add.s32", "sub.s32", "mul.lo.s32", "and.b32", "min.s32"])
            lines.append(f"{guard}{operation} {register()}, {register()}, {source()};")
        elif kind < 0.7:
            lines.append(f"setp.lt.s32 %p0, {register()}, {source()};")
        else:
            lines.append(f"mad.wide.s32 %rd0, {register()}, 4, %data;")
            place = f"[%rd0+{2 * WORDS + 4 * choose.randrange(9)}]"
            lines.append(guard + choose.choice([f"ld.global.u32 %r7, {place};", f"st.global.u32 {place}, %r5;"]))
            lines.append("mad.lo.u32 %r5, %r5, 31, %r7;")
    lines.append("add.u32 %r6, %r6, 1; and.b32 %r8, %t, 3; setp.le.u32 %p1, %r6, %r8; @%p1 bra AGAIN;")
    return "mov.u32 %r7, 1;" + "\n".join(lines) + "xor.b32 %r5, %r5, %r0; st.global.u32 [%own], %r5;"


def outcome(text, shapes):
    kernel, data = wg.GPU(threads=1).load_ptx(text)["kernel"], np.arange(WORDS, dtype=np.uint32)
    faults = []
    for shape in shapes:
        try:
            kernel(3, shape, [data])
        except wg.KernelFault as fault:
            faults.append((fault.line, fault.block, fault.thread, fault.address - data.ctypes.data))
    return data.tolist(), faults


@pytest.mark.parametrize("seed", range(25))
def test_random_kernels_give_the_same_results_and_faults(fusion, seed):
    text, results = kernel_text(random_body(random.Random(seed))), []
    for setting in ("never", "always"):
        fusion(setting)
        results.append(outcome(text, [64, (16, 4), (5, 9), 32]))
    assert results[0] == results[1]


def tangled_body(choose):
    """Chains that share few registers, a carry flag and a few words of memory, which neighbouring lanes reach too."""
    forms = [
        "add.u32 {}, {}, {};", "mul.lo.u32 {}, {}, {};", "xor.b32 {}, {}, {};", "@%p0 sub.u32 {}, {}, {};",
        "add.cc.u32 {}, {}, {};", "addc.u32 {}, {}, {};", "setp.lt.u32 %p0, {}, {};", "mov.u32 {}, %t;",
        "shfl.sync.bfly.b32 {}, {}, 1, 31, -1;", "ld.global.u32 {}, [%own+{at}];", "st.global.u32 [%own+{at}], {};",
        "ld.u32 {}, [%own+{at}];", "ld.shared.u32 {}, [%r8+{at}];", "st.shared.u32 [%r8+{at}], {};",
    ]  # fmt: skip
    registers = [f"%r{number}" for number in range(8)]
    lines = [".shared .b32 tile[40]; mov.u32 %r8, tile; mad.lo.u32 %r8, %t, 4, %r8; mov.u32 %r9, 0;"]
    lines += ["st.shared.u32 [%r8], %t; st.shared.u32 [%r8+16], %t; add.cc.u32 %r0, %t, 1; setp.lt.u32 %p0, %t, 9;"]
    lines += [f"mad.lo.u32 {register}, %t, {choose.getrandbits(32)}, 5;" for register in registers] + ["AGAIN:"]
    lines += [
        choose.choice(forms).format(*choose.choices(registers, k=3), at=4 * choose.randrange(3)) for _ in range(60)
    ]
    lines += ["add.u32 %r9, %r9, 1; setp.lt.u32 %p1, %r9, 3; @%p1 bra AGAIN;"]
    return "\n".join(lines + [f"st.global.u32 [%own+{256 * n}], {own};" for n, own in enumerate(registers, 1)])


@pytest.mark.parametrize("seed", range(8))
def test_steps_are_reordered_only_where_no_result_changes(fusion, seed):
    text, results = kernel_text(tangled_body(random.Random(seed))), []
    for setting in ("never", "always"):
        fusion(setting)
        results.append(outcome(text, [32]))
    assert results[0] == results[1]
    assert not results[0][1]


def test_an_index_that_wraps_inside_a_group_is_not_taken_as_even(fusion, ptx_kernel):
    fusion("always")
    body = """ld.param.u32 %r0, [first]; add.u32 %r1, %r0, %t; cvt.u64.u32 %rd0, %r1; shr.u64 %rd1, %rd0, 32;
    cvt.u32.u64 %r2, %rd1; st.global.u32 [%own], %r2;"""
    kernel, data = ptx_kernel(body, params=".param .u64 data, .param .u32 first"), np.ones(32, np.uint32)
    for first in (0, 0, (1 << 32) - 3):
        kernel(1, 32, [data, first])
        assert not data.any()


@pytest.mark.parametrize("index", ["and.b32 %r2, %r1, 63", "or.b32 %r2, %t, %r0", "bfe.u32 %r2, %r1, 5, 3"])
def test_a_lost_bet_on_bits_or_guards_changes_no_result(fusion, index):
    body = f"""ld.param.u32 %r0, [first]; add.u32 %r1, %r0, %t; {index}; setp.lt.u32 %p0, %r1, 80;
    mad.wide.u32 %rd0, %r2, 4, %data; mov.u32 %r3, 7; @%p0 ld.global.u32 %r3, [%rd0+512];
    shfl.sync.bfly.b32 %r4, %r3, 1, 31, -1; st.global.u32 [%own], %r4;"""
    text, results = kernel_text(body, params=".param .u64 data, .param .u32 first"), {}
    for setting in ("never", "always"):
        fusion(setting)
        kernel, results[setting] = wg.GPU(threads=1).load_ptx(text)["kernel"], []
        for first in (0, 0, 32, 3, 45, 64, 70, 0):
            data = np.arange(256, dtype=np.uint32)
            kernel(1, 32, [data, first])
            results[setting].append(data.tolist())
    assert results["never"] == results["always"]


@pytest.mark.parametrize(
    ("form", "size", "registers"),
    [("u8", 1, "%r3"), ("s16", 2, "%r3"), ("b32", 4, "%r3"), ("v2.b32", 8, "{%r3, %r4}"), ("b64", 8, "%rd1")],
)
def test_guarded_shared_accesses_touch_and_fault_only_where_lanes_pass(fusion, form, size, registers):
    body = f""".shared .align 16 .b8 tile[{8 * size}]; ld.param.u32 %r0, [lanes]; ld.param.u32 %r1, [skew];
    setp.lt.u32 %p0, %t, %r0; mov.u32 %r2, tile; mad.lo.u32 %r2, %t, {size}, %r2; add.u32 %r2, %r2, %r1;
    not.b32 %r3, %t; mul.lo.u32 %r4, %t, 5; cvt.s64.s32 %rd1, %r3;
    @%p0 st.shared.{form} [%r2], {registers};
    mov.u32 %r3, 7; mov.u32 %r4, 9; mov.u64 %rd1, 11; xor.b32 %r2, %r2, {size}; and.b32 %r5, %r0, -2;
    setp.lt.u32 %p1, %t, %r5;
    @%p1 ld.shared.{form} {registers}, [%r2];
    cvt.u32.u64 %r5, %rd1; mad.lo.u32 %r3, %r4, 31, %r3; mad.lo.u32 %r3, %r5, 37, %r3; st.global.u32 [%own], %r3;"""
    text, results = kernel_text(body, params=".param .u64 data, .param .u32 lanes, .param .u32 skew"), {}
    for setting in ("never", "always"):
        fusion(setting)
        kernel, results[setting] = wg.GPU(threads=1).load_ptx(text)["kernel"], []
        for threads, lanes, skew in [
            (32, 8, 0),
            (32, 0, 0),
            (32, 5, 0),
            (6, 32, 0),
            (32, 9, 0),
            (32, 8, 1),
            (32, 2, -8),
        ]:
            data = np.zeros(32, np.uint32)
            try:
                kernel(1, threads, [data, lanes, np.int32(skew)])
                results[setting].append(data.tolist())
            except wg.KernelFault as fault:
                results[setting].append(str(fault))
    assert [type(result) for result in results["never"]] == [list] * 4 + [str] * 3
    assert results["never"] == results["always"]


def test_only_hot_code_is_fused(fusion, monkeypatch, ptx_kernel):
    fusion("auto")
    linked = []
    monkeypatch.setattr(
        "warpglass.engine.fusion.fuser.handler", lambda *details: linked.append(details) or handler(*details)
    )
    kernel, data = ptx_kernel("mul.lo.u32 %r0, %t, 3; st.global.u32 [%own], %r0;"), np.zeros(32, np.uint32)
    kernel(100, 32, [data])
    assert not linked
    kernel(100_000, 32, [data])
    assert len(linked) == 1
    assert data.tolist() == list(range(0, 96, 3))


def test_a_wrong_setting_is_named(fusion, ptx_kernel):
    fusion("sometimes")
    with pytest.raises(wg.Error, match="WARPGLASS_FUSION"):
        ptx_kernel("")(1, 1, [None])
