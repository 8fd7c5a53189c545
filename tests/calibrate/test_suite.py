import numpy as np
import pytest

import warpglass as wg
from tests.calibrate import stand_in
from tests.calibrate.stand_in import StandIn
from warpglass import cli
from warpglass.calibrate import bench, document, driver, suite
from warpglass.calibrate.suite import far_gap, group_sizes
from warpglass.hardware.catalogue import find_gpu
from warpglass.hardware.spec import FIGURES
from warpglass.hardware.targets import Target
from warpglass.toolchain import ptxas
from warpglass.toolchain.nvrtc import compile_cuda

CYCLES = stand_in.CYCLES_PER_ROUND


def small_bench(device, bench_type=bench.Bench):
    return bench_type(device, rounds=1, repeats=1)


def measure(device):
    """Figures as they come, since the stand-in's are not all ones that a GPU could have."""
    table = small_bench(device)
    runnable = [each for each in suite.SUITE if table.capability in each.capabilities]
    return {key: value for each in runnable for key, value in each.measure(table).items()}


def timing_keys(capability):
    keys = {key for key, figure in FIGURES.items() if figure.timing and capability in figure.capabilities}
    unmeasured = "fitted.", "probed.", "accuracy.", "links."  # NVLink takes a second GPU
    return {key for key in keys if not key.startswith(unmeasured)}


@pytest.fixture(scope="module")
def hopper():
    return measure(StandIn())


@pytest.fixture
def calibrate(monkeypatch, tmp_path, capsys):
    """Runs the command on a stand-in with only some microbenchmarks, and gives its status, output and errors."""

    def call(line, *names, device=None):
        monkeypatch.setattr(driver, "Driver", lambda index: device or StandIn())
        monkeypatch.setattr(suite, "SUITE", [each for each in suite.SUITE if each.name in names])
        return cli.main(["calibrate", *line.split()]), *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "Bench", small_bench)
    return call


def test_the_suite_measures_every_timing_figure(hopper):
    assert set(hopper) == timing_keys(90)


def test_an_older_gpu_lacks_only_what_it_has_no_instructions_for():
    assert timing_keys(80) - set(measure(StandIn("a100"))) == {"mma.fp8_rate", "launch.gpc_sms"}


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("fp32.latency", CYCLES / 256),
        ("fp32.lanes", 256 * 1024 / CYCLES),
        ("mma.tf32_rate", 16 * 8 * 8 * 64 * 8 / CYCLES),
        ("wgmma.fp8_rate", 64 * 128 * 32 * 16 * 2 / CYCLES),
        ("tensor_cores.clock_ratio", stand_in.CLOCK_UNDER_LOAD_MHZ / 1980),
        ("l2.near_latency", CYCLES / 32),
        ("tma.bytes_per_cycle", 32 * 16384 / CYCLES),
        ("host.to_device_bandwidth", stand_in.COPY_BYTES_PER_US / 1000),
        ("host.duplex_bandwidth", stand_in.COPY_BYTES_PER_US / 2000),
        ("launch.event_us", stand_in.EVENT_US),
        ("launch.graph_node_us", 1),
        ("launch.gpc_sms", [2]),
    ],
)
def test_figures_follow_from_the_clock_without_its_fixed_cost(hopper, key, expected):
    assert hopper[key] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("stride", "touched"), [(0, 1), (1, 1024), (40, 128)])
def test_global_atomics_do_the_work_that_is_counted(stride, touched):
    table, counters = small_bench(StandIn()), np.empty(1024, np.uint32)
    table.work("sync.global_atomics", bench.Grid(2, 32), table.arena, stride, counters.size, rounds=3)()
    table.device.read(table.arena, counters)
    assert (counters.sum(), np.count_nonzero(counters)) == (3 * 32 * 2 * sum(range(1, 33)), touched)


def test_a_ring_visits_every_place_once():
    table, places = small_bench(StandIn()), np.empty((50, 16), np.uint64)
    at = start = table.ring(50, 128)
    table.device.read(start, places)
    visited = [at := int(places[(at - start) // 128, 0]) for _ in range(50)]
    assert sorted(visited) == list(range(start, start + 50 * 128, 128)) != visited


def test_far_hits_are_told_from_the_spread_of_near_ones():
    random = np.random.default_rng(0)
    near, far, stragglers = random.uniform(250, 325, 3000), random.uniform(420, 505, 1000), np.full(10, 9000)
    assert far_gap(np.concatenate([near, far, stragglers])) == pytest.approx(175, abs=5)
    assert far_gap(np.concatenate([near, stragglers])) == far_gap(np.full(9, 200)) == 0


def test_clusters_with_an_sm_in_common_share_a_gpc():
    assert group_sizes([[0, 1], [4, 5], [2, 3], [8, 9], [1, 2, 8]]) == [6, 2]


def test_only_a_rate_near_a_power_of_two_is_rounded_to_it():
    assert [bench.width(rate) for rate in (123.4, 118, 3.76, 1365)] == [128, 128, 4, 1365]


def test_the_command_writes_a_file_that_loads(calibrate):
    status, output, _ = calibrate("", "wgmma_chains", "pinned_copies")
    assert (status, "stand-in-2sm.toml" in output) == (0, True)
    spec = wg.GPU("stand-in-2sm.toml").spec
    assert (spec.title, spec.basis, spec.sms, spec.dram.bandwidth) == (StandIn.name, "calibrated", 2, 3352)
    assert (spec.sm, spec.block) == (find_gpu("h100").sm, find_gpu("h100").block)
    assert (spec.wgmma.fp16_rate, spec.tensor_cores.bf16_tflops, spec.host.to_host_bandwidth) == (2048, 16.2, 25)
    assert spec.provenance["wgmma.fp16_rate"].note == "microbenchmark wgmma_chains"
    assert spec.provenance["dram.latency"].mark == "assumed"

    status, _, errors = calibrate("")
    assert (status, "pass --out stand-in-2sm.toml to replace it" in errors) == (2, True)


def test_a_failing_microbenchmark_does_not_stop_the_rest(calibrate):
    names = ("dram_streams", "bulk_copies", "pinned_copies")
    status, output, _ = calibrate("--out mine.toml", *names, device=StandIn("a100", MEMORY_CLOCK_RATE=0))
    assert (status, "failed: the driver states no memory clock" in output, "skipped" in output) == (1, True, True)
    spec = find_gpu("mine.toml")
    assert (spec.provenance["dram.read_efficiency"].mark, spec.host.to_host_bandwidth) == ("assumed", 25)


def test_a_figure_that_no_gpu_could_have_is_a_failure(calibrate):
    status, output, _ = calibrate("--out mine.toml", "dram_streams")
    assert (status, "failed: 'dram.read_efficiency'" in output) == (1, True)


@pytest.mark.parametrize("out", ["no/such/folder.toml", "."])
def test_a_file_that_cannot_be_written_is_refused_before_measuring(calibrate, out):
    status, output, errors = calibrate(f"--out {out}")
    assert (status, output, "cannot write" in errors) == (2, "", True)


def test_a_capability_outside_the_catalogue_gets_a_whole_file(tmp_path):
    device = StandIn("rtx4090", COMPUTE_CAPABILITY_MINOR=6, MAX_BLOCKS_PER_MULTIPROCESSOR=16)
    device.name = 'NVIDIA "Odd" \\ name'
    (tmp_path / "odd.toml").write_text(document.describe(device, {}))
    spec = find_gpu(tmp_path / "odd.toml")
    assert (spec.name, spec.title, spec.capability, spec.sm.max_blocks) == ("odd-name", device.name, 86, 16)
    assert (spec.sm.carveouts_kib[-1], spec.provenance["sm.carveouts_kib"].mark) == (100, "assumed")


@pytest.mark.parametrize(
    ("capability", "files"), [(75, "pipes memory sync launch"), (89, "mma"), (90, "wgmma"), (120, "mma sync cluster")]
)
def test_the_kernels_assemble_for_other_generations(capability, files):
    target = Target(capability, "a" if capability == 90 else "")
    for file in files.split():
        assert ptxas.cubin(compile_cuda(bench.KERNELS / f"{file}.cu", target).ptx, target).startswith(b"\x7fELF")
