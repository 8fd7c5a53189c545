"""Surveys a target at each size on each GPU, tries every candidate, and ranks them."""

from __future__ import annotations

import math
import os
import reprlib
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from warpglass.errors import Error
from warpglass.files.cache import digest
from warpglass.hardware.catalogue import find_gpu
from warpglass.hardware.spec import GpuSpec
from warpglass.report.tune import Candidate, Figures, Search, Tuning, reasons, spelled
from warpglass.toolchain import locate
from warpglass.tune import arrays
from warpglass.tune.sweeps import Journal, Outcome, sweep
from warpglass.tune.target import Axes, Job, Target, grid_of, release

Gpu = str | os.PathLike[str] | GpuSpec

TIMEOUT_SECONDS = 600

_URGENCY = ("faulty", "unfinished", "refused")


def tune(
    target: Target,
    *,
    gpus: Gpu | Iterable[Gpu] = "h100",
    sizes: Axes | Iterable[Axes] = (),
    check: bool = False,
    timeout: float | None = TIMEOUT_SECONDS,
    save: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Tuning:
    """Rank the candidates of a `TritonScript`, a `CudaKernel` or a `CudaProgram` by their predicted time.

    `sizes` is a mapping such as `{"N": [512, 1024]}`, whose combinations are all tuned, or a list of such. With
    `check`, each candidate also runs whole under the checker, and its results are compared with the others'. `timeout`
    is in seconds, for each candidate. The other keywords are those of `sweep`.
    """
    if not isinstance(target, Target):
        raise Error(f"tune takes a TritonScript, a CudaKernel or a CudaProgram, not {reprlib.repr(target)}")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise Error(f"the timeout must be a number of seconds above 0, not {reprlib.repr(timeout)}")
    specs, shapes = _specs(gpus), _sizes(sizes)
    target.validate(next(iter(specs.values())), shapes)
    if save is not None:
        Journal(save)  # so that a wrong file fails before any work
    job = Job(target, specs, timeout)
    runs = [{"gpu": gpu, "size": size} for gpu in specs for size in shapes]
    try:
        # Never resumed: a survey is what notices that a source has changed.
        searches, failures = _searches(target, runs, sweep(job.survey, runs, workers=workers, scheduler=scheduler))
        points = [
            _point(run, number, search, offer, specs) | {"check": bool(check)}
            for run, number, search in searches
            for offer in search["offers"]
            if not offer["refusal"]
        ]
        where: dict[str, Any] = {"workers": workers, "scheduler": scheduler, "progress": progress}
        outcomes = sweep(job.trial, points, save=save, context=_toolchain(), fresh=fresh, confirm=job.confirm, **where)
    finally:
        release()
    remaining = iter(outcomes)
    ranked = [
        _rank(run["gpu"], search, [_refused(offer) or next(remaining) for offer in search["offers"]])
        for run, _, search in searches
    ]
    if all(not search.ranked and len({each.problem for each in search.dropped}) == 1 for search in ranked):
        raise Error(f"no candidate of {target.name} runs: {ranked[0].dropped[0].problem}")
    resumed = sum(outcome.resumed for outcome in outcomes)
    return Tuning(target.name, ranked, failures, bool(check), resumed, None if save is None else os.fspath(save))


def _specs(gpus: Gpu | Iterable[Gpu]) -> dict[str, GpuSpec]:
    """By labels that tell namesakes apart."""
    listed = [gpus] if isinstance(gpus, str) or not isinstance(gpus, Iterable) else list(gpus)
    specs: dict[str, GpuSpec] = {}
    for spec in dict.fromkeys(find_gpu(getattr(gpu, "spec", gpu)) for gpu in listed):
        namesakes = sum(other.name == spec.name for other in specs.values())
        specs[f"{spec.name} ({namesakes + 1})" if namesakes else spec.name] = spec
    if not specs:
        raise Error("there is no GPU to tune for; name one, such as 'h100'")
    return specs


def _sizes(sizes: Axes | Iterable[Axes]) -> list[dict[str, Any]]:
    listed = [sizes] if isinstance(sizes, Mapping) or not isinstance(sizes, Iterable) else sizes
    shapes = {repr(size): size for axes in listed for size in grid_of(axes, "sizes")}
    return list(shapes.values()) or [{}]


def _searches(target: Target, runs: list[Any], surveys: list[Outcome]) -> tuple[list[Any], list[str]]:
    """Each search with its run and its number there, and what went wrong."""
    searches, failures = [], []
    for run, survey in zip(runs, surveys, strict=True):
        searches += [(run, *numbered) for numbered in enumerate(survey.value["searches"] if survey.value else ())]
        if failure := survey.error or survey.value["failure"]:
            place = ", ".join(filter(None, [run["gpu"], spelled(run["size"])]))
            failures.append(f"{target.name} on {place}: {failure}")
    if not searches:
        raise Error(f"cannot tune {failures[0]}")
    return searches, failures


def _point(run: Any, number: int, search: Any, offer: Any, specs: Mapping[str, GpuSpec]) -> dict[str, Any]:
    """A candidate's key in the saved file. What it launches is compared by `Job.confirm`."""
    return {
        "kernel": search["kernel"],
        **run,
        "settings": offer["settings"],
        "search": number,
        "selector": offer["selector"],
        "code": search["code"],
        "figures": digest(specs[run["gpu"]]),
    }


def _refused(offer: Any) -> Outcome | None:
    return Outcome(error=offer["refusal"]) if offer["refusal"] else None


def _toolchain() -> list[Any]:
    tools = [*locate.programs("ptxas"), *locate.programs("nvdisasm"), *locate.programs("nvcc")]
    tools += [library for library, _ in locate.nvrtc_libraries()]
    return [shutil.which("g++"), *((tool.name, tool.stat().st_size) for tool in tools)]


def _rank(gpu: str, search: Any, outcomes: Sequence[Outcome]) -> Search:
    candidates = [_candidate(offer, outcome) for offer, outcome in zip(search["offers"], outcomes, strict=True)]
    sketches = {n: each.value["sketches"] for n, each in enumerate(outcomes) if "sketches" in (each.value or ())}
    outliers, notes = _compare(sketches)
    for index, names in outliers.items():
        problem = f"its results in {', '.join(names)} differ from those of most candidates"
        candidates[index] = replace(candidates[index], status="faulty", problem=problem)
    ranked = sorted((each for each in candidates if each.status == "ranked"), key=lambda each: each.time_us)
    dropped = sorted((each for each in candidates if each.status != "ranked"), key=lambda c: _URGENCY.index(c.status))
    if any(each.status == "unfinished" for each in dropped):
        notes.append("Some candidates did not finish, and one of them may be faster. Running again tries them again.")
    return Search(search["kernel"], gpu, search["size"], ranked, dropped, reasons(ranked), notes)


def _candidate(offer: Any, outcome: Outcome) -> Candidate:
    if outcome.error is not None:
        return Candidate(offer["settings"], offer["paste"], "refused" if outcome.final else "unfinished", outcome.error)
    fields = {name: value for name, value in outcome.value.items() if name not in ("sketches", "launches")}
    figures = Figures(**fields.pop("figures")) if "figures" in fields else None
    return Candidate(offer["settings"], offer["paste"], figures=figures, **fields)


def _compare(sketches: dict[int, Any]) -> tuple[dict[int, list[str]], list[str]]:
    """The candidates whose results differ from a majority's, with the arrays at fault; or why that is unknown."""
    if len(sketches) < 2:
        return {}, []
    first = next(iter(sketches.values()))
    if not all(arrays.have_same_inputs(first, each) for each in sketches.values()):
        return {}, ["Results were not compared, since the inputs differ from run to run. Seed them."]
    for reference in sketches.values():
        outliers = {index: names for index, each in sketches.items() if (names := arrays.differing(reference, each))}
        if 2 * len(outliers) < len(sketches):
            return outliers, []
    names = sorted({name for each in sketches.values() for name in arrays.differing(first, each)})
    return {}, [f"The candidates' results in {', '.join(names)} differ, with no majority to say which are right."]
