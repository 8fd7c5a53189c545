"""One stub serves every type and width of an instruction, and must tell them apart by its table."""

import numpy as np
import pytest

import warpglass as wg
from warpglass.codegen import jit


def kernel(body):
    ptx = f"""
    .version 8.3
    .target sm_90
    .address_size 64
    .visible .entry k(.param .u64 data) {{
        .reg .b64 %data, %wide; .reg .b32 %lane, %high, %at, %x, %y; .reg .pred %odd;
        .shared .align 16 .b32 tile[128];
        ld.param.u64 %data, [data];
        mov.u32 %lane, %tid.x;
        shl.b32 %high, %lane, 16;
        and.b32 %x, %lane, 1;
        setp.ne.u32 %odd, %x, 0;
        {body}
        ret;
    }}"""
    return wg.GPU("h100", threads=1).load_ptx(ptx)["k"]


def check(body, threads):
    report = kernel(body).check(1, threads, [np.zeros(256, np.int32)])
    return [each.kind for each in report.findings], [each.kind for each in report.notes]


@pytest.mark.parametrize("threads", [32, 64])
@pytest.mark.parametrize(
    ("store", "agree"),
    [
        ("st.global.u16 [%data], %high;", True),
        ("st.global.u32 [%data], %high;", False),
        ("st.global.v4.u32 [%data], {1, 2, 3, 4};", True),
        ("st.global.v4.u32 [%data], {1, 2, 3, %lane};", False),
        ("@%odd st.shared.u32 [tile], %x;", True),
        ("@!%odd st.shared.u32 [tile], %lane;", False),
        ("shr.u32 %y, %lane, 5; st.u32 [%data], %y;", None),  # only the lanes of one warp agree
    ],
)
def test_stores_to_one_address_race_only_if_their_stored_bytes_differ(store, agree, threads):
    findings, notes = check(store, threads)
    assert (findings, notes) == (([], ["race"]) if agree or (agree is None and threads == 32) else (["race"], []))


@pytest.mark.parametrize(("offset", "kind"), [(1 << 20, "out-of-bounds"), (2, "misaligned")])
@pytest.mark.parametrize("access", ["ld.shared.u32 %y, [%at]; st.global.u32 [%data], %y;", "st.shared.u32 [%at], %y;"])
def test_a_bad_address_faults_before_its_shadow_is_used(access, offset, kind):
    body = f"mov.u32 %at, tile; ld.global.u32 %x, [%data]; add.u32 %at, %at, %x; add.u32 %at, %at, {offset}; {access}"
    assert check(body, threads=1)[0] == [kind]


@pytest.mark.parametrize(("second", "findings"), [(16, []), (12, ["uninitialized"])])
def test_a_group_of_reads_may_span_padding_but_not_read_it(second, findings):
    body = f"""
        mov.u32 %at, tile;
        st.shared.u32 [%at], 1; st.shared.u32 [%at+16], 2;
        bar.sync 0;
        mad.lo.u32 %at, %lane, 4, %at;
        ld.shared.u32 %x, [%at]; ld.shared.u32 %y, [%at+{second}];
        add.u32 %x, %x, %y;
        st.global.u32 [%data], %x;"""
    assert check(body, threads=1)[0] == findings


def test_accesses_of_other_types_compile_nothing_beyond_a_plain_run(monkeypatch):
    check("ld.global.u32 %y, [%data]; st.global.u32 [%data+4], %y;", threads=1)
    other, data = kernel("ld.global.cs.v2.s16 {%x, %y}, [%data]; st.global.wt.u8 [%data+9], %y;"), np.zeros(4, np.int32)
    other(1, 1, [data])
    monkeypatch.setattr(jit, "compile_unit", None)
    assert not other.check(1, 1, [data]).findings
