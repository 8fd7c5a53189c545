"""Predicted against measured time, over the recorded `time` cases, with the held-out ones apart.

Pick cost is how much slower than a family's fastest tuning the one predicted to be fastest really is. A counter counts
where the GPU measured 10,000 or more. Exits 1 if a case does not profile or a target is missed.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

import warpglass as wg

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.recordings import cases, launch  # noqa: E402

COUNTERS = (
    "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
    "smsp__inst_executed.sum",
    "dram__bytes_read.sum",
)
LEAST_COUNT, COUNTER_TOLERANCE = 10_000, 0.1
RECORDINGS = ROOT / "tests" / "recordings"
SPLIT = json.loads((RECORDINGS / "corpus" / "split.json").read_text())
GROUPS = {topic: group for group, topics in SPLIT.items() for topic in topics}
ERROR_TARGETS = {"fitted": 0.08, "fitted, by cause": 0.10, "held out": 0.08}
MARKERS = {"fitted": ("o", "#0072b2"), "fitted, by cause": ("s", "#56b4e9"), "held out": ("^", "#d55e00")}
PICK_COST_TARGET, AGREEMENT_TARGET = 0.05, 0.9


@dataclass(frozen=True)
class Point:
    """One case on one GPU. `counters` holds predicted over measured."""

    gpu: str
    group: str
    name: str
    family: str
    kind: str
    predicted_us: float
    measured_us: float
    warm_error: float | None
    counters: dict[str, float]
    seconds: float

    @property
    def error(self) -> float:
        return self.predicted_us / self.measured_us - 1


def group_of(case: cases.Case) -> str:
    if case.folder.name == "holdout":
        return "held out"
    if group := GROUPS.get(case.name.split("-")[0]):
        return group
    return "fitted, by cause" if case.folder.name == "training" or case.name.startswith("cause_") else "fitted"


def predict(case: cases.Case, gpu: str) -> Point:
    measured = case.measured(gpu)
    kernel, arguments, _ = launch.prepare(case, wg.GPU(gpu))
    start = time.perf_counter()
    profile = kernel.profile(**arguments, warm="warm_time_us" in measured)
    seconds = time.perf_counter() - start
    counted = {name: count for name in COUNTERS if (count := measured["counters"].get(name, 0)) >= LEAST_COUNT}
    ratios = {name: profile.metrics.get(name, 0) / count for name, count in counted.items()}
    warm = profile.warm_time_us and profile.warm_time_us / measured["warm_time_us"] - 1
    names = gpu, group_of(case), case.name, case.spec["family"], profile.kind
    return Point(*names, profile.time_us, measured["time_us"], warm, ratios, seconds)


def predict_all(chosen: Sequence[tuple[cases.Case, str]]) -> Iterator[Point]:
    for case, gpu in chosen:
        try:
            point = predict(case, gpu)
        except wg.Error as error:
            print(f"{gpu} {case.name}: {error}", flush=True)
            continue
        times = f"{point.predicted_us:7.1f} us, measured {point.measured_us:7.1f}"
        print(f"{gpu} {case.name:<66}{times} {point.error:+7.1%} in {point.seconds:4.1f} s", flush=True)
        yield point


def pick_cost(points: Sequence[Point]) -> float:
    """The mean over families of two or more. A tie counts as its slowest member."""
    families = defaultdict(list)
    for point in points:
        families[point.family].append(point)
    costs = []
    for family in filter(lambda family: len(family) > 1, families.values()):
        picked = min(family, key=lambda point: (point.predicted_us, -point.measured_us))
        costs.append(picked.measured_us / min(point.measured_us for point in family) - 1)
    return statistics.mean(costs or [0])


def summarise(points: Sequence[Point]) -> bool:
    """Print a Markdown table, and say whether every target holds."""
    print(
        "\n| GPU | cases | count | mean error | worst | warm | pick cost | counters within 10% | median s | longest s |"
    )
    print("| --- " * 10 + "|")
    holds = True
    for gpu, group in sorted({(point.gpu, point.group) for point in points}):
        these = [point for point in points if (point.gpu, point.group) == (gpu, group)]
        errors, seconds = [abs(point.error) for point in these], [point.seconds for point in these]
        near = [abs(ratio - 1) <= COUNTER_TOLERANCE for point in these for ratio in point.counters.values()]
        warm_errors = [abs(point.warm_error) for point in these if point.warm_error is not None]
        warm = f"{statistics.mean(warm_errors):.1%}" if warm_errors else ""
        error, cost, agreement = statistics.mean(errors), pick_cost(these), statistics.mean(near or [1])
        print(
            f"| {gpu} | {group} | {len(these)} | {error:.1%} | {max(errors):.0%} | {warm} | {cost:.1%} "
            f"| {agreement:.0%} | {statistics.median(seconds):.1f} | {max(seconds):.1f} |"
        )
        if group in ERROR_TARGETS:
            holds &= error <= ERROR_TARGETS[group] and cost <= PICK_COST_TARGET and agreement >= AGREEMENT_TARGET
    return holds


def print_ranges(points: Sequence[Point]) -> None:
    """The `accuracy` table of the H100's description: the 5th and 95th percentiles of the held-out cases."""
    ratios = defaultdict(list)
    for point in points:
        if (point.gpu, point.group) == ("h100", "held out"):
            ratios[point.kind].append(point.measured_us / point.predicted_us)
    for kind, these in sorted(ratios.items()):
        low, high = np.percentile(these, (5, 95))
        print(f"{kind}: {low:.2f} to {high:.2f}, over {len(these)} cases")


def plot(points: Sequence[Point], file: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "warpglass", "font.size": 9})
    gpus = sorted({point.gpu for point in points})
    times = [time_us for point in points for time_us in (point.measured_us, point.predicted_us)]
    ends = [min(times) / 1.5, max(times) * 1.5]
    figure = Figure(figsize=(3.7 * len(gpus), 3.9), layout="constrained")
    for axes, gpu in zip(figure.subplots(1, len(gpus), squeeze=False)[0], gpus, strict=True):
        axes.fill_between(ends, [0.9 * end for end in ends], [1.1 * end for end in ends], color="0.87", label="±10%")
        for group, (marker, colour) in MARKERS.items():
            if pairs := [(p.measured_us, p.predicted_us) for p in points if (p.gpu, p.group) == (gpu, group)]:
                axes.plot(*zip(*pairs, strict=True), marker, color=colour, markersize=4, alpha=0.8, label=group)
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, title=gpu.upper(), aspect="equal")
        axes.set(xlabel="measured, µs", ylabel="predicted, µs")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.legend(frameon=False, loc="upper left")
    figure.savefig(file, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="h100,h200", help="recorded GPUs, with commas between (default: %(default)s)")
    parser.add_argument("--match", default=".", metavar="REGEX", help="only the cases whose GROUP/FOLDER/NAME matches")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="write an SVG; needs matplotlib")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every case's times and counter ratios")
    options = parser.parse_args()
    if options.plot:
        import matplotlib  # noqa: F401  # If it is missing, better now than after every profile.
    matching = [
        (case, gpu)
        for gpu in options.gpu.lower().split(",")
        for case in cases.load(RECORDINGS, "time")
        if re.search(options.match, f"{group_of(case)}/{case.folder.name}/{case.name}")
    ]
    chosen = [(case, gpu) for case, gpu in matching if case.measured(gpu)]
    if not chosen:
        parser.error("no recorded case matches on those GPUs")
    points = list(predict_all(chosen))
    holds = summarise(points)
    print(f"\n{len(points)} of {len(chosen)} profiled; {len(matching) - len(chosen)} more have no recorded time")
    print_ranges(points)
    if options.json:
        options.json.write_text(json.dumps([asdict(point) for point in points], indent=1) + "\n")
    if options.plot and points:
        plot(points, options.plot)
    return 0 if holds and len(points) == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
