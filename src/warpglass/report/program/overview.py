"""A whole program in tables and notes, which the terminal and the page both show. Each run has a column."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from warpglass.hardware.spec import BASES
from warpglass.report import terminal
from warpglass.report.profile import words
from warpglass.report.profile.runs import Launches, Run, side_by_side
from warpglass.report.profile.sources import source_lines
from warpglass.report.profile.summary import Summary
from warpglass.report.program.activity import MOST_EVENTS, Activity, Cause, Tally, modules
from warpglass.report.program.advice import Advice, advice, place
from warpglass.report.program.records import Label, Origin
from warpglass.runtime.work import Site

_LONGEST_PROBLEM = 300
_HOLDERS = {
    "parameters": "parameters",
    "forward": "activations",
    "backward": "gradients and backward's temporaries",
    "optimizer": "optimizer's state and temporaries",
    "": "other memory",
}
_CAUSES = {
    "sync": "after the host waited at {}",
    "sleep": "the host sleeps at {}",
    "host": "the host is still issuing work",
    "order": "waiting for a launch, an event or another GPU",
}
_COMMUNICATION = {
    "transfer_us": "communication",
    "exposed_us": "exposed communication",
    "straggler_us": "waiting for stragglers",
    "bubble_us": "pipeline bubbles",
}
_LONGEST_CODE = 56
_LEAST_SHARE = 0.005


class Cell(NamedTuple):
    """`value` is a time, and `remarks` go with it. Without a time, they say why."""

    value: str
    remarks: tuple[str, ...] = ()
    launches: Launches | None = None
    share: float | None = None


class Row(NamedTuple):
    label: str
    remark: str
    cells: list[Cell]


class Table(NamedTuple):
    title: str
    rows: list[Row]


class Overview:
    """A table has at most `most_rows`."""

    def __init__(self, runs: Sequence[Run], most_rows: int) -> None:
        self.runs, self._most_rows = runs, most_rows
        self._source = functools.cache(lambda file: source_lines(file, ""))
        self._summaries: dict[Launches, Summary] = {}

    def summary(self, launches: Launches) -> Summary:
        if launches not in self._summaries:
            assert launches.profile
            self._summaries[launches] = Summary(launches.profile)
        return self._summaries[launches]

    @property
    def labels(self) -> list[str]:
        return [words.printable(run.label) for run in self.runs]

    @functools.cached_property
    def kernels(self) -> list[Row]:
        """The costliest first. A cell has the mean time of one launch."""
        rows = sorted(side_by_side(self.runs), key=lambda row: -_first(row).total_us)
        return [
            Row(
                words.kernel_name(_first(row).kernel), _extent(_first(row)), [self._cell(run, row) for run in self.runs]
            )
            for row in rows
        ]

    def _reference(self, run: Run) -> Run:
        return run.base or self.runs[0]

    def _cell(self, run: Run, row: list[Launches | None]) -> Cell:
        launches, reference = row[self.runs.index(run)], row[self.runs.index(self._reference(run))]
        if launches is None or launches.profile is None:
            return Cell("", (_brief(launches.problem if launches else run.failure) or "not launched",))
        remarks = [self.summary(launches).bottleneck.label]
        if reference and reference is not launches and reference.profile:
            remarks.insert(0, words.change(launches.mean_us, reference.mean_us))
        if _extent(launches) != _extent(_first(row)):
            remarks.append(_extent(launches))
        return Cell(words.duration(launches.mean_us), tuple(remarks), launches)

    def trials(self, run: Run) -> list[Row]:
        """What autotuning tried, in its order."""
        return [
            Row(words.kernel_name(each.kernel), words.printable(each.configuration or ""), [self._trial(each)])
            for each in run.trials
        ]

    def _trial(self, launches: Launches) -> Cell:
        if launches.profile is None:
            return Cell("", (_brief(launches.problem),))
        return Cell(words.duration(launches.mean_us), (self.summary(launches).bottleneck.label,), launches)

    @property
    def totals(self) -> list[Row]:
        timed = functools.partial(self._row, words.duration)
        rows = [
            timed("end to end", lambda run: run.activity.end_to_end_us, compares=True),
            timed("a step of the optimizer", lambda run: run.activity.step_us, compares=True),
            timed("the GPU is busy", lambda run: run.activity.busy_us),
            timed("the GPU idles", lambda run: sum(run.activity.idle.values())),
            *(timed(label, functools.partial(_mean_of, key)) for key, label in _COMMUNICATION.items()),
            timed("kernels, each alone", lambda run: run.kernel_us, compares=True),
            timed("saved by programmatic launches", lambda run: run.overlap_us),
            self._copies("copies to the GPU", "to_device"),
            self._copies("copies to the host", "to_host"),
            self._row(terminal.size, "peak memory in use", lambda run: run.activity.peak.used_bytes),
            Row("peak memory reserved", "", [_reserved(run) for run in self.runs]),
        ]
        return [rows[0], *(row for row in rows[1:] if any(cell.value for cell in row.cells))]

    def _row(
        self, spell: Callable[[Any], str], label: str, measure: Callable[[Run], Any], compares: bool = False
    ) -> Row:
        cells = []
        for run in self.runs:
            value, reference, remarks = measure(run), self._reference(run), list[str]()
            if compares and not run.is_complete:
                remarks.append("incomplete")
            elif compares and reference is not run and reference.is_complete and value and measure(reference):
                remarks.append(words.change(value, measure(reference)))
            cells.append(Cell(spell(value) if value else "", tuple(remarks)))
        return Row(label, "", cells)

    def _copies(self, label: str, kind: str) -> Row:
        first = self.runs[0].activity.copies(kind)
        volume = f"{words.scaled(first.size, 'B')} in {words.counted(first.count, 'copy', 'copies')}"
        return self._row(words.duration, label, lambda run: run.activity.copies(kind).time_us)._replace(remark=volume)

    @property
    def tables(self) -> list[Table]:
        activities = [run.activity for run in self.runs]
        found, work = [breakdowns(each) for each in activities], [each.work_us for each in activities]

        def of(key: str, title: str, name: Callable[[Any, Tally], tuple[str, str]]) -> Table:
            tallies = {name: tally for each in reversed(found) for name, tally in each[key].items()}
            columns = [{name: tally.time_us for name, tally in each[key].items()} for each in found]
            return self._table(f"GPU time by {title}", columns, work, lambda each: name(each, tallies[each]))

        peaks, lengths = [each.peak for each in activities], [each.end_to_end_us for each in activities]
        used, holders = [each.used_bytes for each in peaks], [each.holders for each in peaks]
        kinds = [_merged(each, lambda origin: _HOLDERS[origin.phase]) for each in holders]
        lines = [_merged(each, lambda origin: origin._replace(module="")) for each in holders]
        idle = [_merged(each.idle, _cause) for each in activities]
        tables = [
            of("operators", "operator", lambda name, tally: (name, words.counted(tally.count, "call"))),
            of("lines", "line", lambda site, _: (place(site), self._code(site))),
            of("modules", "module", lambda name, tally: (words.printable(name), _backward(tally))),
            of("ranges", "NVTX range", lambda name, _: (_brief(name), self._times(name))),
            self._table("why the GPU idles", idle, lengths, lambda name: (name, "")),
            self._table("memory at the peak, by line", lines, used, self._holder, terminal.size),
            self._table("memory at the peak", kinds, used, lambda name: (name, ""), terminal.size),
        ]
        has_kinds = any(origin.phase for each in holders for origin in each)
        return [each for each in tables[: None if has_kinds else -1] if each.rows]

    def _table(
        self,
        title: str,
        columns: Sequence[Mapping[Any, float]],
        wholes: Sequence[float],
        name: Callable[[Any], tuple[str, str]],
        spell: Callable[[Any], str] = words.duration,
    ) -> Table:
        shares = [
            {key: value / (whole or 1) for key, value in each.items()}
            for each, whole in zip(columns, wholes, strict=True)
        ]
        greatest = {key: max(column.get(key, 0) for column in shares) for each in shares for key in each}
        least = _LEAST_SHARE * (max(greatest.values(), default=0) if title.startswith("GPU time") else 1)
        keys = sorted((key for key in greatest if greatest[key] >= least), key=lambda key: -greatest[key])

        def cell(column: Mapping[Any, float], share: float | None, key: Any) -> Cell:
            return Cell("") if share is None else Cell(spell(column[key]), (words.percent(share),), share=share)

        rows = [
            Row(*name(key), [cell(column, each.get(key), key) for column, each in zip(columns, shares, strict=True)])
            for key in keys[: self._most_rows]
        ]
        return Table(title, rows)

    def _code(self, site: Site | None) -> str:
        lines = self._source(site.file)[site.line - 1 : site.line] if site else []
        return words.clipped("".join(lines).strip(), _LONGEST_CODE)

    def _holder(self, origin: Origin) -> tuple[str, str]:
        return place(origin.site), _HOLDERS[origin.phase] if origin.phase else self._code(origin.site)

    def _times(self, name: str) -> str:
        count = next((run.activity.ranges[name].count for run in self.runs if name in run.activity.ranges), 0)
        return f"{count:,} times" if count > 1 else ""

    @property
    def advice(self) -> list[tuple[str, Advice]]:
        """Each with its message, and once, for the first GPU to which it applies."""
        found: dict[tuple[str, Site | None], tuple[str, Advice]] = {}
        for run, label in zip(self.runs, self.labels, strict=True):
            for each in [] if run.base else advice(run.activity):
                message = each.message + (f" That is on {label}." if len(self.runs) > 1 else "")
                found.setdefault((each.kind, each.site if each.kind != "host-bound" else None), (message, each))
        return list(found.values())

    @property
    def notes(self) -> list[str]:
        notes = [note for run in self.runs for note in _notes(run)]
        return [words.printable(note) for note in dict.fromkeys([*notes, *_general_notes(self.runs)])]


def _first(row: list[Launches | None]) -> Launches:
    return next(filter(None, row))


def _extent(launches: Launches) -> str:
    count = words.counted(launches.count, "launch", "launches")
    return f"grid {words.shape(launches.grid)}" + (f", {count}" if launches.count > 1 else "")


def _brief(problem: str | None) -> str:
    return words.clipped(words.printable(" ".join((problem or "").split())), _LONGEST_PROBLEM)


def repeats(launches: Launches) -> str | None:
    """How one profile stands for several launches."""
    if launches.count < 2:
        return None
    if launches.simulated == 1:
        return f"All {launches.count:,} launches do the same work, so one was simulated."
    return (
        f"Its work depends on its data, so {launches.simulated:,} of {launches.count:,} launches were simulated. "
        "This is the slowest."
    )


def operator_name(label: Label) -> str:
    return words.kernel_name(label.name) if label.kind == "kernel" else words.printable(label.name)


def breakdowns(activity: Activity) -> dict[str, dict[Any, Tally]]:
    """The GPU's time. A module's and a range's includes that of those within it."""
    return {
        "operators": activity.by(lambda label: [operator_name(label)]),
        "modules": activity.by(modules),
        "lines": activity.by(lambda label: filter(None, [label.origin.site])),
        "ranges": activity.by(lambda label: label.ranges),
    }


def _merged(values: Mapping[Any, float], key: Callable[[Any], Any]) -> Mapping[Any, float]:
    merged: Counter[Any] = Counter()
    for each, value in values.items():
        merged.update({key(each): value})
    return merged


def _mean_of(key: str, run: Run) -> float:
    return sum(each[key] for each in run.activity.communication.values()) / run.activity.gpus


def _cause(cause: Cause) -> str:
    return _CAUSES[cause.kind].format(place(cause.site))


def _backward(tally: Tally) -> str:
    return f"{words.percent(tally.backward_us / tally.time_us)} backward" if tally.backward_us else ""


def _reserved(run: Run) -> Cell:
    size = run.activity.peak.reserved_bytes
    return Cell(terminal.size(size), (f"of {terminal.size(run.spec.allocatable_bytes)}",)) if size else Cell("")


def _notes(run: Run) -> Iterator[str]:
    waits = {gpu: each["straggler_us"] for gpu, each in run.activity.communication.items()}
    if waits and max(waits.values()) - min(waits.values()) > _LEAST_SHARE * run.activity.end_to_end_us:
        last, longest = min(waits, key=waits.__getitem__), words.duration(max(waits.values()))
        yield f"GPU {last} is the straggler of {run.label}: others wait in collectives for up to {longest} in all."
    if run.base:
        yield f"{run.label} is {run.base.label} with {', '.join(run.settings)}."
        return
    if run.failure:
        yield f"On {run.label} the program stopped: {_brief(run.failure)}"
    if run.untimed:
        count, names = words.counted(run.untimed.total(), "launch", "launches"), map(words.kernel_name, run.untimed)
        yield f"Not timed: {count} that --kernel leaves out ({_brief(', '.join(names))})."
    for each in run.own_launches:
        if each.problem and each.profile:
            yield f"Not timed: some launches of {words.kernel_name(each.kernel)}: {_brief(each.problem)}"
    if run.activity.tallies:
        yield f"On {run.label}, predictions rest on {BASES[run.spec.basis]}."
    if rough := run.activity.by(lambda label: [label.name] * label.is_roofline):
        share, some = words.percent(run.activity.roofline_share), list(rough)[:5]
        yield f"On {run.label}, {share} of the GPU's time rests on a roofline alone ({', '.join(some)})."


def _general_notes(runs: Sequence[Run]) -> Iterator[str]:
    activities = [run.activity for run in runs]
    if any(label.name.startswith("aten::") for each in activities for label in each.tallies):
        rough = "" if any(each.roofline_share for each in activities) else " No time rests on a roofline alone."
        yield f"The models of torch's operators were fitted to an H100.{rough}"
    if any(each.tallies for each in activities):
        yield "The host's time is that of its calls to the GPU; its own code, such as loading data, takes none."
    if (processes := max(len({track.process for track in each.tracks}) for each in activities)) > 1:
        yield f"{processes:,} processes used a GPU. Those on the same one take turns. The memory is the largest's."
    if (gpus := max(each.gpus for each in activities)) > 1:
        yield f"Busy and idle times are the mean of {gpus} GPUs, and the times of their work are summed."
    if any(run.trials for run in runs):
        yield "Autotuning picked by predicted time. Its launches are left out of the totals."
    if any(each.events > MOST_EVENTS for each in activities):
        yield f"The timeline shows the first {MOST_EVENTS:,} events. The figures count all."
