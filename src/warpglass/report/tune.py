"""What tuning gives: a ranking for each kernel, size and GPU, why its winner wins, and how a terminal shows it."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from warpglass.errors import Error
from warpglass.files.documents import write_json
from warpglass.report import terminal
from warpglass.report.profile import words
from warpglass.report.profile.analysis import RESOURCES, SATURATED
from warpglass.report.profile.summary import Summary
from warpglass.timing.result import STALL_REASONS, Profile

VERSION = 1

Status = Literal["ranked", "refused", "faulty", "unfinished"]

CLOSE = 0.05  # a lead below this is within the model's error

_NOTABLE, _BUSY, _CLEARLY_MORE, _MOST_CAUSES = 0.1, 0.4, 1.25, 2
_FLAWS = {
    "spills": "register spills",
    "local-array": "local arrays",
    "bank-conflict": "bank conflicts",
    "uncoalesced": "uncoalesced accesses",
    "divergence": "divergent branches",
    "atomics": "contended atomics",
}
_NOT_WAITING = ("selected", "not_selected")

WIDTH, TOP = 140, 10

_LONGEST_PROBLEM, _MOST_PASTED = 300, 3
_FIGURES = ("time", "vs best", "registers", "shared", "blocks/SM", "waves")


@dataclass(frozen=True)
class Figures:
    """What a ranking shows of a profile, and compares. It is saved as JSON."""

    time_us: float
    grid: list[int]
    block: list[int]
    cluster: list[int] | None
    registers: int
    shared_bytes: int
    spill_bytes: int
    blocks_per_sm: int
    warps_per_sm: float  # achieved
    waves: float
    balance: float  # the average SM's blocks over the busiest one's
    dispatch_us: float  # how long the GPU takes just to hand out the blocks
    bottleneck: str
    verdict: str
    busy_us: dict[str, float]  # how long each unit would take alone, at its peak
    pressure: dict[str, float]  # how busy each is while the kernel runs, on the busiest SMs
    stalls: dict[str, float]  # shares of all warps' cycles
    advice: dict[str, float]  # by kind, the share of the time at stake
    basis: str

    @staticmethod
    def of(profile: Profile) -> Figures:
        summary, fit = Summary(profile), profile.occupancy
        reading, sms = summary.analysis, profile.spec.sms
        return Figures(
            time_us=profile.time_us,
            grid=list(profile.grid),
            block=list(profile.block),
            cluster=list(profile.cluster) if profile.cluster else None,
            registers=fit.demand.registers,
            shared_bytes=profile.shared_bytes,
            spill_bytes=profile.spill_bytes,
            blocks_per_sm=fit.blocks_per_sm,
            warps_per_sm=profile.achieved_occupancy * profile.spec.sm.max_warps,
            waves=reading.blocks / fit.blocks_per_wave,
            balance=reading.blocks / (math.ceil(reading.blocks / sms) * sms),
            dispatch_us=reading.blocks / profile.spec.launch.blocks_per_us,
            bottleneck=summary.bottleneck.label,
            verdict=summary.bottleneck.sentence,
            busy_us={key: each.fraction * profile.time_us for key, each in profile.throughput.items()},
            pressure=reading.pressure,
            stalls={reason: share for reason in STALL_REASONS if (share := reading.stall_share(reason))},
            advice={each.kind: each.weight for each in reversed(summary.advice)},
            basis=summary.basis,
        )


@dataclass(frozen=True)
class Candidate:
    """`paste` is its settings as source text. Where it makes several launches, `figures` are the costliest kernel's.

    One that is not ranked has a `problem`. It is `refused` if it would not compile or launch, `faulty` if it faults or
    fails a check, and `unfinished` after a crash or a timeout.
    """

    settings: dict[str, Any]
    paste: str
    status: Status = "ranked"
    problem: str | None = None
    time_us: float = math.inf
    figures: Figures | None = None


@dataclass(frozen=True)
class Search:
    """One kernel at one size on one GPU. `ranked` has the fastest first, and `reasons` says why that one wins."""

    kernel: str
    gpu: str
    size: dict[str, Any]
    ranked: list[Candidate]
    dropped: list[Candidate]
    reasons: list[str]
    notes: list[str]

    @property
    def best(self) -> Candidate | None:
        return self.ranked[0] if self.ranked else None


@dataclass(frozen=True, repr=False)
class Tuning:
    """Printing it gives the report. `failures` are sizes and GPUs that gave no search, or not all of theirs."""

    program: str
    searches: list[Search]
    failures: list[str] = field(default_factory=list)
    checked: bool = False
    resumed: int = 0  # candidates that came from the saved file
    saved_in: str | None = None

    def __repr__(self) -> str:
        return f"<Tuning of {self.program}: {len(self.searches)} searches>"

    def __str__(self) -> str:
        return f"{terminal.plain(rankings(self), WIDTH)}\n{to_paste(self)}".rstrip()

    @property
    def best(self) -> Candidate:
        """The winner, where there is one search."""
        if len(self.searches) != 1:
            raise Error(f"there are {len(self.searches)} searches, each with its own best; take it from .searches")
        if (best := self.searches[0].best) is None:
            raise Error("every candidate was dropped; print this result to see why")
        return best

    @property
    def is_clean(self) -> bool:
        """Whether every search has a winner, nothing is left to do, and no check failed."""
        bad = ("unfinished", "faulty") if self.checked else ("unfinished",)
        troubled = any(each.status in bad for search in self.searches for each in search.dropped)
        return all(search.ranked for search in self.searches) and not troubled and not self.failures

    def to_dict(self) -> dict[str, Any]:
        """What `warpglass tune --json` writes."""
        document = {"version": VERSION, **asdict(self)}
        for search in document["searches"]:
            search["best"] = search["ranked"][0]["settings"] if search["ranked"] else None
            for candidate in search["dropped"]:
                candidate["time_us"] = candidate["time_us"] if candidate["figures"] else None
        return document

    def save_json(self, path: str | os.PathLike[str]) -> None:
        write_json(self.to_dict(), os.fspath(path), "the tuning")


def spelled(settings: Mapping[str, Any]) -> str:
    return words.printable(" ".join(f"{name}={value}" for name, value in settings.items()))


def reasons(ranked: Sequence[Candidate]) -> list[str]:
    """How the winner differs from the nearest clear loser, and from a middling one."""
    if not ranked or (figures := ranked[0].figures) is None:
        return []
    best, found = ranked[0], [figures.verdict]
    close = sum(each.time_us <= (1 + CLOSE) * best.time_us for each in ranked)
    for rank in sorted({rank for rank in (close, len(ranked) // 2) if close <= rank < len(ranked)}):
        rival = ranked[rank]
        assert rival.figures
        apart = {name: value for name, value in rival.settings.items() if best.settings.get(name) != value}
        causes = [cause for _, cause in sorted(_causes(figures, rival.figures), reverse=True)[:_MOST_CAUSES]]
        found.append(
            f"Number {rank + 1} ({spelled(apart)}) takes {rival.time_us / best.time_us:.2f}x as long"
            + (f". The winner {'; and '.join(causes)}." if causes else ", from no one cause.")
        )
    if close > 1:
        found.append(
            f"The first {close} are within {CLOSE:.0%} of one another, closer than the model can tell; "
            "time those on the GPU."
        )
    return found


def _causes(winner: Figures, loser: Figures) -> Iterator[tuple[float, str]]:
    """Each with roughly the share of the loser's time that it explains, which only orders them."""
    for unit, pressure in loser.pressure.items():
        if pressure >= _BUSY and (saving := 1 - winner.busy_us.get(unit, 0) / loser.busy_us[unit]) >= _NOTABLE:
            less = f"asks {words.percent(saving)} less of {RESOURCES.get(unit, unit)}"
            yield saving * pressure, f"{less}, which that one keeps {words.percent(pressure)} busy"
    if (idle := 1 - loser.balance / winner.balance) >= _NOTABLE / 2:
        shares = f"{words.percent(winner.balance)} of the time against {words.percent(loser.balance)}"
        yield idle, f"divides more evenly among the SMs, which have blocks for {shares}"
    if (dispatch := (loser.dispatch_us - winner.dispatch_us) / loser.time_us) >= _NOTABLE:
        counts = f"{math.prod(winner.grid):,} blocks against {math.prod(loser.grid):,}"
        yield dispatch, f"has {counts}, which take {words.duration(loser.dispatch_us)} just to start"
    for kind, flaw in _FLAWS.items():
        if kind in loser.advice and kind not in winner.advice:
            yield loser.advice[kind], f"avoids that one's {flaw}"
    yield from _latency(winner, loser)


def _latency(winner: Figures, loser: Figures) -> Iterator[tuple[float, str]]:
    """Only where the loser leaves its busiest unit idle for longer."""
    unused = max(winner.pressure.values()) - max(loser.pressure.values())
    if unused <= 0 and max(loser.pressure.values()) >= SATURATED:
        return
    weight = max(unused, _NOTABLE / 2)
    if winner.warps_per_sm >= _CLEARLY_MORE * loser.warps_per_sm:
        counts = f"{winner.warps_per_sm:.0f} warps an SM against {loser.warps_per_sm:.0f}"
        yield weight * 0.9, f"hides latency behind {counts}"
    waits = [reason for reason in loser.stalls if reason not in _NOT_WAITING]
    if reason := max(waits, key=lambda reason: loser.stalls[reason] - winner.stalls.get(reason, 0), default=None):
        less, more = winner.stalls.get(reason, 0), loser.stalls[reason]
        if more - less >= _NOTABLE / 2 and more >= _CLEARLY_MORE * less:
            yield weight, f"spends less time {STALL_REASONS[reason]} ({less:.0%} against {more:.0%})"


def rankings(tuning: Tuning, top: int = TOP) -> RenderableType:
    """`top` is how many candidates of each search to list."""
    parts = [part for search in tuning.searches for part in _search_report(search, top)]
    facts = terminal.table("", "")
    facts.columns[0].style, facts.columns[0].no_wrap = "bold", True
    bases = {(each.gpu, each.best.figures.basis) for each in tuning.searches if each.best and each.best.figures}
    for gpu, basis in sorted(bases):
        facts.add_row(words.printable(f"basis, {gpu}"), basis)
    facts.add_row("check", "Ranked candidates passed." if tuning.checked else "Candidates were timed, not checked.")
    if tuning.saved_in:
        earlier = f"; {words.counted(tuning.resumed, 'candidate')} came from there" if tuning.resumed else ""
        facts.add_row("saved", words.printable(f"In {tuning.saved_in}{earlier}."))
    for failure in tuning.failures:
        facts.add_row("failed", "\n".join(map(words.printable, failure.splitlines())))
    return Group(*parts, facts)


def to_paste(tuning: Tuning) -> str:
    """Each winner, then its close runners-up, as plain lines that no terminal's width may wrap. None stands twice."""
    wins: dict[tuple[str, str], dict[str, list[str]]] = {}
    for rank, search in itertools.product(range(_MOST_PASTED), tuning.searches):
        ranked = search.ranked
        if rank < len(ranked) and (behind := ranked[rank].time_us / ranked[0].time_us - 1) <= CLOSE:
            label = f"{spelled(search.size)} (+{behind:.1%})".strip() if rank else spelled(search.size) or "the winner"
            wins.setdefault((search.kernel, search.gpu), {}).setdefault(ranked[rank].paste, []).append(label)
    lines = []
    for (kernel, gpu), winners in wins.items():
        lines += ["", f"# {kernel} on {gpu}"]
        for paste, labels in winners.items():
            first, *rest = paste.splitlines() or [""]
            lines += [f"{first}  # {'; '.join(labels)}", *rest]
    return "\n".join(map(words.printable, lines))


def _search_report(search: Search, top: int) -> Iterator[RenderableType]:
    where = ", ".join(filter(None, [words.printable(f"{search.kernel} on {search.gpu}"), spelled(search.size)]))
    counts = f"{len(search.ranked)} ranked" + (f", {len(search.dropped)} dropped" if search.dropped else "")
    yield Text(f"{where}: {counts}", "bold")
    if search.ranked:
        yield from ("", _ranking_table(search, top), "")
    for index, reason in enumerate(search.reasons):
        yield Text(reason, "" if index else "bold cyan")
    for note in search.notes:
        yield Text(f"! {words.printable(note)}", "yellow")
    if search.dropped:
        yield from ("", Text("dropped", "bold"))
    for candidate in search.dropped[:top]:
        yield Padding(Text(spelled(candidate.settings)), (0, 0, 0, 2), expand=False)
        yield Padding(Text(_gist(candidate.problem or ""), "dim"), (0, 0, 0, 4), expand=False)
    if len(search.dropped) > top:
        yield Text(f"  and {len(search.dropped) - top} more")
    yield ""


def _gist(problem: str) -> str:
    """Its first line, and the second where the first only leads up to it."""
    return words.clipped(words.printable(re.sub(r":\n\s*", ": ", problem).partition("\n")[0]), _LONGEST_PROBLEM)


def _ranking_table(search: Search, top: int) -> RenderableType:
    """The slowest is listed too, to show how much the choice matters."""
    ranked, settings = search.ranked, [each.settings for each in (*search.ranked, *search.dropped)]
    names = list(dict.fromkeys(name for each in settings for name in each))
    names = [name for name in names if len({repr(each.get(name)) for each in settings}) > 1] or names
    headers = ["", *map(words.printable, names), *_FIGURES, "bound by"]
    table = terminal.table(*headers, numeric=range(len(headers) - 1))
    for rank, each in enumerate(ranked, 1):
        if (figures := each.figures) and (rank <= top or rank == len(ranked)):
            table.add_row(
                str(rank),
                *(words.printable(str(each.settings.get(name, ""))) for name in names),
                words.duration(each.time_us),
                f"{each.time_us / ranked[0].time_us:.2f}x",
                f"{figures.registers}{', spills' if figures.spill_bytes else ''}",
                terminal.size(figures.shared_bytes),
                str(figures.blocks_per_sm),
                f"{max(figures.waves, 0.01):,.2f}",
                figures.bottleneck,
                style="bold" if rank == 1 else None,
            )
    return table
