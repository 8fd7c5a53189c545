"""How far `warpglass tune`'s pick is from the true best, by the times that tuning_record.py measured on a GPU.

Triton's version changes the code, so the recorded one must be installed. Exits 1 if a pick misses the target.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
import triton

from warpglass.report.tune import Search, spelled
from warpglass.tune import TritonScript, tune

HERE = Path(__file__).resolve().parent
TARGET = 0.05


def compare(search: Search, rows: list[dict[str, Any]]) -> tuple[float, str]:
    """What the pick costs, and a row of the table."""
    measured = {spelled(row["settings"]): row["time_us"] for row in rows if "time_us" in row}
    predicted = {spelled(each.settings): each.time_us for each in search.ranked}
    if apart := predicted.keys() ^ measured.keys():
        raise SystemExit(f"only one of Warpglass and the GPU launches: {', '.join(sorted(apart))}")
    times = [measured[name] for name in predicted]
    cost, best_of_three = times[0] / min(times) - 1, min(times[:3]) / min(times) - 1
    error = statistics.mean(abs(predicted[name] / measured[name] - 1) for name in predicted)
    correlation = np.corrcoef(np.arange(len(times)), np.argsort(np.argsort(times)))[0, 1]
    return cost, (
        f"| {rows[0]['kernel']} {' x '.join(map(str, rows[0]['size']))} | {len(times)} of {len(rows)} | {cost:.1%} "
        f"| {best_of_three:.1%} | {statistics.median(times) / min(times) - 1:.0%} | {error:.1%} | {correlation:.2f} |"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", nargs="?", type=Path, default=HERE / "tuning_h100.json")
    parser.add_argument("--gpu", default="h100", help="the GPU of the recording (default: %(default)s)")
    parser.add_argument("--workers", type=int, metavar="N")
    parser.add_argument("--save", metavar="FILE", help="keep every prediction, and resume from them")
    options = parser.parse_args()
    recording = json.loads(options.recording.read_text())
    if recording["triton"] != triton.__version__:
        parser.error(f"the recording is of Triton {recording['triton']}, and this is {triton.__version__}")
    spaces: dict[tuple[str, tuple[int, ...]], list[dict[str, Any]]] = {}
    for row in recording["candidates"]:
        spaces.setdefault((row["kernel"], tuple(row["size"])), []).append(row)
    print("| kernel | launch | pick | best of the first 3 | median candidate | mean error | rank correlation |")
    print("| --- " * 7 + "|")
    costs = []
    for (kernel, size), rows in spaces.items():
        script = TritonScript(HERE.parent / "examples" / f"tune_{kernel}.py", size)
        tuning = tune(script, gpus=options.gpu, workers=options.workers, save=options.save)
        cost, line = compare(tuning.searches[0], rows)
        costs.append(cost)
        print(line, flush=True)
    return 0 if max(costs) <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
