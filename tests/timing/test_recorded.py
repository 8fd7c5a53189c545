"""A few recorded durations. `benchmarks/timing_accuracy.py` compares them all."""

from pathlib import Path

import pytest

from tests.recordings import cases, launch
from warpglass.timing.code.walk import Walker
from warpglass.timing.native.roles import Role
from warpglass.timing.trace import tracer

CASES = {case.name: case for case in cases.load(Path(cases.__file__).parent, "time")}


@pytest.mark.parametrize(
    "name",
    [
        "pointer_chase__32768_kb",
        "sgemm__tiled",
        "sgemm__blocked",
        "gemm_warp_specialised__128x256_stages4",
        "triton90_matmul_4096x4096x2048__pointer_128x128x32_w4_s2_g8",  # waits for its copies to land
        "triton90_matmul_4096x4096x2048__pointer_128x256x64_w8_s3_g8",  # its products hold back its copies
    ],
)
def test_a_prediction_is_within_a_tenth_of_the_h100(gpu, name):
    kernel, arguments, _ = launch.prepare(CASES[name], gpu)
    assert kernel.profile(**arguments).time_us == pytest.approx(CASES[name].measured("h100")["time_us"], rel=0.1)


def test_the_error_on_a_sample_of_held_out_kernels(gpu):
    """Every fourth. The model is never fitted to them, so a change that fails here has lost accuracy."""
    errors = []
    for case in [case for case in CASES.values() if case.folder.name == "holdout"][::4]:
        kernel, arguments, _ = launch.prepare(case, gpu)
        errors.append(abs(kernel.profile(**arguments).time_us / case.measured("h100")["time_us"] - 1))
    assert sum(errors) / len(errors) < 0.07
    assert max(errors) < 0.35


def test_blocks_that_are_traced_in_batches_keep_their_own_mbarrier_phases(gpu, monkeypatch):
    kernel, arguments, _ = launch.prepare(CASES["tma_copy__box_32x64"], gpu)
    batched = kernel.profile(**arguments)
    monkeypatch.setattr(tracer, "BATCHES", 1)
    whole = kernel.profile(**arguments)
    assert batched.stalls["mbarrier"]
    assert (batched.metrics, batched.ptx_lines, batched.timeline) == (whole.metrics, whole.ptx_lines, whole.timeline)


def test_no_access_is_lost_where_ptxas_splits_a_segment_at_a_guard(gpu, monkeypatch):
    bind, is_bound = Walker._bound, []

    def watched(walker, visits, sites):
        bound = bind(walker, visits, sites)
        records, roles = {record for _, record, _, _ in bound}, walker._matching.sites.table["role"][sites]
        is_bound.extend(record in records for record, role in enumerate(roles) if role in (Role.LOAD, Role.STORE))
        return bound

    monkeypatch.setattr(Walker, "_bound", watched)
    kernel, arguments, _ = launch.prepare(CASES["matmul_device_tma"], gpu)
    kernel.profile(**arguments)
    assert set(is_bound) == {True}
