"""Run microbenchmarks on a real, idle GPU, and write the TOML file that --gpu takes.

The exit status is 1 if a microbenchmark failed; its figures are then left to be assumed.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from warpglass.calibrate import bench, document, driver, suite
from warpglass.errors import Error
from warpglass.files import output
from warpglass.hardware.figure import Figures


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="FILE", help="where to write (default: the GPU's name with .toml)")
    parser.add_argument("--device", type=int, default=0, metavar="N", help="which GPU to measure (default: 0)")


def run(arguments: argparse.Namespace) -> int:
    measured: Figures = {}
    failures = 0
    with driver.Driver(arguments.device) as device:
        document.require_known(device)
        out = arguments.out or _unused(Path(f"{document.gpu_name(device)}.toml"))
        output.writable(out, "--out")
        print(f"Measuring {device.name}", flush=True)
        for outcome in suite.run_suite(bench.Bench(device)):
            print(f"  {outcome.name:<20}{_summary(outcome)}", flush=True)
            measured |= outcome.figures
            failures += bool(outcome.problem)
        text = document.describe(device, measured)
    output.write(out, text, "--out")
    print(f"Wrote {len(measured)} measured figures to {out}. Pass it to --gpu or wg.GPU.")
    return 1 if failures else 0


def _unused(default: Path) -> Path:
    if os.path.exists(default):
        raise Error(f"{default} exists; pass --out {default} to replace it, or name another file")
    return default


def _summary(outcome: suite.Outcome) -> str:
    if outcome.problem:
        return f"failed: {outcome.problem}"
    return ", ".join(f"{key} {value}" for key, (value, _) in outcome.figures.items()) or "skipped: not on this GPU"
