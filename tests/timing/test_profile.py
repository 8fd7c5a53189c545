"""Each cause of slowness shows in a profile, by the amount that first principles give."""

import ctypes
import mmap

import numpy as np
import pytest

import warpglass as wg
from warpglass.hardware.catalogue import all_gpus, override
from warpglass.timing import sampling
from warpglass.timing.chip import group
from warpglass.timing.trace import survey, tracer, undo
from warpglass.toolchain import locate, sass

LOAD_SECTORS = "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum"
LOAD_WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum"
INSTRUCTIONS = "smsp__inst_executed.sum"


def floats(count):
    return np.zeros(count, np.float32)


@pytest.mark.parametrize(("stride", "sectors"), [(0, 1), (1, 4), (2, 8), (8, 32), (33, 32)])
def test_a_warp_reads_the_sectors_that_its_lanes_touch(cuda_module, stride, sectors):
    profile = cuda_module["copy_strided"].profile(8, 64, (floats(512 * 33), floats(512), stride))
    assert profile.metrics[LOAD_SECTORS] == 16 * sectors
    (line,) = [line for line in profile.source_lines if line.counts.sectors]
    assert (line.line, line.counts.ideal_sectors) == (3, 16 * (min(sectors, 4) + 4))


@pytest.mark.parametrize("ways", [1, 2, 32])
def test_each_way_of_a_bank_conflict_takes_a_cycle(cuda_module, ways):
    short, long = (cuda_module["banks"].profile(1, 1024, (floats(1024), ways, rounds)) for rounds in (64, 128))
    assert long.metrics[LOAD_WAVEFRONTS] == 32 * 128 * ways
    assert long.cycles - short.cycles >= 0.98 * 32 * 64 * ways
    assert ways == 1 or long.cycles - short.cycles <= 1.1 * 32 * 64 * ways


@pytest.mark.parametrize("rounds", [1, 7, 30, 1001])
def test_an_unrolled_loop_does_each_trip_once(cuda_module, rounds):
    assert cuda_module["chain"].profile(1, 32, (floats(32), rounds)).flops == {"fp32": 2 * 32 * rounds}


def test_warps_hide_latency_until_the_schedulers_are_full(cuda_module):
    one, four, eight = (cuda_module["chain"].profile(1, 128 * n, (floats(1024), 20_000)) for n in (1, 4, 8))
    assert one.cycles == pytest.approx(4 * 20_000, rel=0.3)
    assert four.cycles < 1.3 * one.cycles
    assert 1 <= eight.cycles / (eight.metrics[INSTRUCTIONS] / 4) < 1.25


def test_lanes_that_diverge_run_both_ways(cuda_module):
    by_lane, by_warp = (cuda_module["two_ways"].profile(1, 64, (floats(64), shift, 4000)) for shift in (0, 5))
    assert by_lane.metrics[INSTRUCTIONS] == pytest.approx(2 * by_warp.metrics[INSTRUCTIONS], rel=0.02)
    assert sum(line.counts.divergent_branches for line in by_lane.ptx_lines) == 2
    assert sum(line.counts.divergent_branches for line in by_warp.ptx_lines) == 0


@pytest.mark.parametrize(("lanes", "time_us"), [(0, 31.3), (16, 83.2), (32, 68.5)])
def test_branches_that_are_taken_divergent_or_untaken_cost_what_an_h200_showed(cuda_module, lanes, time_us):
    assert cuda_module["skip"].profile(1, 32, (floats(32), 200, lanes)).time_us == pytest.approx(time_us, rel=0.04)


def test_one_block_over_a_wave_doubles_the_time(cuda_module):
    full, over = (cuda_module["chain"].profile(n, 32, (floats(32), 20_000), 200_000).cycles for n in (132, 133))
    assert over / full == pytest.approx(2, rel=0.05)


def test_the_slowest_block_sets_the_time_wherever_it_is(cuda_module):
    alone = cuda_module["one_slow_block"].profile(1, 32, (floats(32), 0, 20_000))
    among = cuda_module["one_slow_block"].profile(100, 32, (floats(32), 57, 20_000))
    assert among.cycles == pytest.approx(alone.cycles, rel=0.01)
    assert among.metrics[INSTRUCTIONS] < 1.3 * alone.metrics[INSTRUCTIONS]


def test_blocks_share_out_a_work_queue(cuda_module):
    few, many = (
        cuda_module["work_queue"].profile(blocks, 32, (floats(32 * 64), np.zeros(1, np.int32), 64, 5000))
        for blocks in (1, 16)
    )
    assert few.cycles / many.cycles == pytest.approx(16, rel=0.3)


def test_the_order_of_blocks_decides_what_the_l2_keeps(cuda_module):
    tiles, small = 128, override(cuda_module.gpu.spec, {"l2_bytes": 2 << 20, "sms": 4})
    together, apart = (
        cuda_module["read_tiles"].profile(
            4 * tiles, 256, (floats(tiles << 14), floats(1024 * tiles), repeat, tiles), spec=small
        )
        for repeat in (4, 1)
    )
    assert together.metrics["dram__bytes_read.sum"] == pytest.approx(tiles << 16, rel=0.1)
    assert apart.metrics["dram__bytes_read.sum"] == pytest.approx(4 * tiles << 16, rel=0.1)


def test_a_stream_runs_at_the_bandwidth_of_dram(cuda_module):
    launch = 1056, 256, (floats(1056 << 14), floats(1056 * 256), 1, 1056)
    usual = cuda_module["read_tiles"].profile(*launch)
    halved = cuda_module["read_tiles"].profile(*launch, spec=override(usual.spec, {"dram.bandwidth": 1676}))
    assert 0.75 < usual.throughput["dram"].fraction < halved.throughput["dram"].fraction < 0.95
    assert max(usual.stalls, key=usual.stalls.get) == "long_scoreboard"


def test_a_small_table_costs_dram_nothing_whether_or_not_its_line_is_sampled(cuda_module, monkeypatch):
    count, slow = 1 << 18, override(cuda_module.gpu.spec, {"dram.bandwidth": 100})
    launches = [(count // 256, 256, (floats(count), floats(128), first)) for first in range(0, 128, 32)]
    whole = cuda_module["polynomial"].profile(*launches[0], spec=slow)
    monkeypatch.setattr(survey, "REQUESTS", count // 8)
    for launch in launches:
        sampled = cuda_module["polynomial"].profile(*launch, spec=slow)
        assert sampled.metrics["dram__bytes_read.sum"] == pytest.approx(4 * count, rel=0.02)
        assert sampled.time_us == pytest.approx(whole.time_us, rel=0.1)


def test_sectors_written_in_part_are_read_from_dram_first(cuda_module):
    small = override(cuda_module.gpu.spec, {"l2_bytes": 1 << 20})
    whole, part = (
        cuda_module["fill_strided"].profile(1024, 256, (floats(8 << 18), stride), spec=small) for stride in (1, 8)
    )
    assert whole.metrics["dram__bytes_read.sum"] == 0
    assert part.metrics["dram__bytes_read.sum"] == pytest.approx(32 << 18, rel=0.05)


def test_float_atomics_in_shared_memory_retry_for_each_lane_of_an_address(cuda_module):
    apart, together = (
        cuda_module["tally"].profile(1, 32, (np.arange(32, dtype=np.int32) * step, floats(32))) for step in (1, 0)
    )
    loop = (together.metrics[INSTRUCTIONS] - apart.metrics[INSTRUCTIONS]) / (64 * 31)
    assert loop in range(3, 8)


@pytest.mark.parametrize(("wavefronts", "repeats"), [(0, 0), (0, 1), (1, 0)])
def test_a_retried_atomic_with_an_empty_record_takes_a_finite_time(cuda_module, monkeypatch, wavefronts, repeats):
    simulate, machines = group.simulate, []

    def emptied(chip, sample, *rest):
        sample.streams.records["wavefronts"], sample.streams.records["detail"] = wavefronts, repeats
        machines.append(simulate(chip, sample, *rest))
        return machines[-1]

    monkeypatch.setattr(group, "simulate", emptied)
    cuda_module["tally"].profile(1, 32, (np.arange(32, dtype=np.int32), floats(32)))
    assert np.isfinite(machines[0].totals[0]["bank_cycles"])


def test_constants_come_one_address_at_a_time(cuda_module):
    eight, sixteen = (cuda_module["constants"].profile(1, 256, (floats(256), mask)) for mask in (7, 15))
    assert sixteen.cycles - eight.cycles == pytest.approx(8 * 64 * 8 * eight.spec.fitted.constant_cycles, rel=0.1)


def test_warps_that_leave_early_skip_the_rest(cuda_module):
    profile = cuda_module["first_thread_stores"].profile(1, 1024, (floats(1),))
    (store,) = [line for line in profile.ptx_lines if line.counts.sectors]
    assert store.counts.instructions < 32


def test_spills_are_counted(cuda_module):
    profile = cuda_module["spilling"].profile(1, 32, (floats(48 * 32), 10))
    assert profile.spill_bytes > 0
    assert sum(line.counts.spill_instructions for line in profile.ptx_lines) > 100


def test_stalls_account_for_a_warps_whole_life(cuda_module):
    profile = cuda_module["banks"].profile(1, 64, (floats(64), 4, 50))
    for track in profile.timeline.warps:
        assert all(a.end == b.start for a, b in zip(track.intervals, track.intervals[1:], strict=False))
    issuing = sum(
        each.end - each.start for t in profile.timeline.warps for each in t.intervals if each.state == "selected"
    )
    assert issuing == profile.stalls["selected"] == profile.metrics[INSTRUCTIONS]
    assert sum(profile.stalls.values()) == pytest.approx(2 * profile.timeline.cycles, rel=0.05)


def test_a_profile_depends_neither_on_the_run_nor_on_where_arrays_lie(cuda_module):
    storage = floats(1 << 17)
    first, second = (
        cuda_module["copy_strided"].profile(300, 64, (storage[offset:], floats(19_200), 3)) for offset in (0, 20)
    )
    assert (first.metrics, first.ptx_lines, first.timeline) == (second.metrics, second.ptx_lines, second.timeline)


def test_a_sample_gives_what_the_whole_grid_does(cuda_module, monkeypatch):
    small = override(cuda_module.gpu.spec, {"sms": 4, "sm.max_blocks": 2})
    launch = 4000, 64, (floats(256_000), floats(256_000), 1)
    whole = cuda_module["copy_strided"].profile(*launch, spec=small, sample=False)
    monkeypatch.setattr(survey, "_CLUSTERS", 500)
    monkeypatch.setattr(sampling, "_DETAIL_CLUSTERS", 400)
    sampled = cuda_module["copy_strided"].profile(*launch, spec=small)
    assert whole.sampling.complete
    assert sampled.sampling.simulated_blocks == 400 < sampled.sampling.traced_blocks < 4000
    for name in ("gpu__time_duration.sum", INSTRUCTIONS, LOAD_SECTORS, "dram__bytes_read.sum"):
        assert sampled.metrics[name] == pytest.approx(whole.metrics[name], rel=0.05)


def test_a_survey_ends_once_a_stream_is_steady(cuda_module, monkeypatch):
    small = override(cuda_module.gpu.spec, {"l2_bytes": 2 << 20})
    launch = 40_000, 256, (floats(40_000 * 256), floats(40_000 * 256), 1)
    whole = cuda_module["copy_strided"].profile(*launch, spec=small)
    monkeypatch.setattr(survey, "_WORTH_SPARING", 0)
    monkeypatch.setattr(survey, "_BATCH_WORK", 200_000)
    short = cuda_module["copy_strided"].profile(*launch, spec=small)
    assert short.sampling.traced_blocks < whole.sampling.traced_blocks / 4
    for name in ("gpu__time_duration.sum", "dram__bytes_read.sum", "dram__bytes_write.sum"):
        assert short.metrics[name] == pytest.approx(whole.metrics[name], rel=0.03)


def test_a_long_block_is_timed_from_its_start(cuda_module, monkeypatch):
    launch = 1, 256, (floats(256), 2, 20_000)
    whole = cuda_module["banks"].profile(*launch)
    monkeypatch.setattr(tracer, "_RECORDS", 1 << 16)
    cut = cuda_module["banks"].profile(*launch)
    assert cut.cycles == pytest.approx(whole.cycles, rel=0.05)
    assert "first trips" in cut.basis.notes[0]


def test_long_loops_are_timed_from_their_first_trips(cuda_module, monkeypatch):
    launch = 6, 128, (floats(128 << 12), 2, 30, 4000)
    whole = cuda_module["two_phases"].profile(*launch, sample=False)
    monkeypatch.setattr(sampling, "_FOLDED_WARP", 20_000)
    folded = cuda_module["two_phases"].profile(*launch)
    assert "first trips" in folded.basis.notes[0]
    for name in ("gpu__time_duration.sum", INSTRUCTIONS, LOAD_SECTORS, LOAD_WAVEFRONTS):
        assert folded.metrics[name] == pytest.approx(whole.metrics[name], rel=0.03)


def test_a_profile_touches_no_array_that_steers_nothing(cuda_module):
    pages = mmap.mmap(-1, 1 << 24)
    data = np.frombuffer(pages, np.float32)
    libc = ctypes.CDLL(None)
    libc.mprotect(ctypes.c_void_p(data.ctypes.data), len(pages), 0)
    profile = cuda_module["copy_strided"].profile(len(data) // 256, 256, (data, data, 1))
    libc.mprotect(ctypes.c_void_p(data.ctypes.data), len(pages), mmap.PROT_READ)
    assert profile.metrics[LOAD_SECTORS] == len(pages) // 32


def test_indices_that_a_kernel_stores_steer_it(cuda_module):
    indices = np.full(64, 1 << 30, np.int32)
    profile = cuda_module["store_then_gather"].profile(1, 64, (indices, indices, floats(64 * 8)))
    assert profile.metrics[LOAD_SECTORS] == 8 + 64
    assert (indices == 1 << 30).all()


def test_a_profile_does_not_depend_on_the_hosts_threads(cuda_module, monkeypatch):
    monkeypatch.setattr(survey, "_FIRST_WORK", 1000)
    profiles = []
    for threads in (1, 3):
        monkeypatch.setattr(cuda_module.gpu.device, "threads", threads)
        profiles.append(cuda_module["copy_strided"].profile(4000, 64, (floats(1 << 20), floats(256_000), 3)))
    assert profiles[0].metrics == profiles[1].metrics
    assert profiles[0].sampling.traced_blocks == 4000


def test_each_block_of_a_relay_waits_for_the_one_before(cuda_module):
    profile = cuda_module["relay"].profile(200, 32, (np.zeros(200, np.int32),))
    assert profile.sampling.traced_blocks == 200
    assert profile.cycles == pytest.approx(200 * profile.spec.probed.flag_latency, rel=0.5)


def test_a_second_launch_finds_in_the_l2_what_fits(cuda_module):
    def gain(count):
        profile = cuda_module["copy_strided"].profile(count // 256, 256, (floats(count), floats(count), 1), warm=True)
        return profile.time_us / profile.warm_time_us

    assert gain(1 << 20) > 1.15
    assert gain(1 << 24) < 1.05


def interrupt(stage, share):
    if share:
        raise KeyboardInterrupt


@pytest.mark.parametrize("in_memory", [0, 100])
@pytest.mark.parametrize(
    ("bad", "progress", "error"), [(-1, None, None), (3, None, wg.KernelFault), (-1, interrupt, KeyboardInterrupt)]
)
def test_profiling_leaves_no_mark(cuda_module, capsys, monkeypatch, in_memory, bad, progress, error):
    monkeypatch.setattr(undo, "_IN_MEMORY_CHUNKS", in_memory)
    data, counter, kept = np.arange(80 * 1024, dtype=np.int32), np.zeros(1, np.int32), np.zeros(80, np.uint64)
    heap = cuda_module.gpu.device.heap
    heap.free(free_at := heap.allocate(16))
    try:
        cuda_module["leave_marks"].profile(80, 1024, (data, counter, kept, bad), progress=progress)
        raised = None
    except (wg.KernelFault, KeyboardInterrupt) as caught:
        raised = type(caught)
    assert raised is error
    assert np.array_equal(data, np.arange(80 * 1024))
    assert not (counter.any() or kept.any() or cuda_module.variable("launches").any())
    assert heap.copy().allocate(16) == free_at
    assert capsys.readouterr() == ("", "")


def test_without_a_toolchain_the_profile_says_that_it_is_rougher(cuda_module, monkeypatch):
    launch = 132, 256, (floats(132 * 256), 8, 200)
    real = cuda_module["banks"].profile(*launch)
    monkeypatch.setattr(locate, "programs", lambda name: [])
    sass.disassemble.cache_clear()
    rough = cuda_module["banks"].profile(*launch)
    assert (real.basis.code, rough.basis.code) == ("sass", "ptx")
    assert "pip install" in rough.basis.notes[0]
    assert rough.time_us == pytest.approx(real.time_us, rel=0.2)


def test_every_gpu_can_be_profiled(ptx_kernel):
    kernel = ptx_kernel("ld.global.u32 %r0, [%own]; add.u32 %r0, %r0, 1; st.global.u32 [%own], %r0;", target="sm_80")
    for spec in {spec.capability: spec for spec in all_gpus()}.values():
        profile = kernel.profile(4, 32, (np.zeros(32, np.uint32),), spec=spec)
        assert 1 < profile.time_us < 10
        assert profile.basis.figures == spec.basis
        assert profile.basis.assumed or spec.basis == "validated"


def test_a_block_that_fits_no_sm_is_refused(cuda_module):
    with pytest.raises(wg.LaunchError, match="cannot launch chain on rtx4090"):
        cuda_module["chain"].profile(1, 32, (floats(32), 1), 200_000, spec="rtx4090")
