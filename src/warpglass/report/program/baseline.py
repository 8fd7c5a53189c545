"""What has changed since a profile that was saved as JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

from warpglass.errors import Error
from warpglass.files import documents
from warpglass.report import terminal
from warpglass.report.profile import words
from warpglass.report.profile.document import VERSION
from warpglass.report.program.overview import Cell, Row

_WANTED = "a file that `warpglass profile --json` wrote"
_MOST_CHANGES = 6
_LEAST_CHANGE = 0.005  # of the whole

_Time = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class _Part(msgspec.Struct):
    name: str
    time_us: _Time


class _Launches(msgspec.Struct):
    kernel: str
    total_us: _Time
    autotuning: str | None = None
    problem: str | None = None


class _Memory(msgspec.Struct):
    peak_bytes: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)] = 0


class Saved(msgspec.Struct):
    """One run. The first release timed no operators, and its `end_to_end_us` is a mere sum."""

    gpu: str
    end_to_end_us: _Time
    kernel_us: _Time
    launches: list[_Launches]
    settings: list[str] = []
    failure: str | None = None
    step_us: _Time | None = None
    operators: list[_Part] | None = None
    modules: list[_Part] = []
    memory: _Memory = msgspec.field(default_factory=_Memory)

    @property
    def is_complete(self) -> bool:
        return not (self.failure or any(each.problem for each in self.launches if each.autotuning is None))

    @property
    def kernels(self) -> Iterator[_Part]:
        return (_Part(words.kernel_name(each.kernel), each.total_us) for each in self.launches if not each.autotuning)


class _Document(msgspec.Struct):
    runs: Annotated[list[Saved], msgspec.Meta(min_length=1)]


class Comparison(NamedTuple):
    """`slowdown` is a fraction, or None where the runs cannot be compared."""

    title: str
    rows: list[Row]
    slowdown: float | None
    note: str = ""


def read(path: str) -> list[Saved]:
    try:
        return msgspec.convert(documents.read_json(path, _WANTED, VERSION), _Document).runs
    except msgspec.ValidationError as error:
        raise Error(f"{path} is not a program's profile ({error}); pass {_WANTED}") from None


def compare(olds: Sequence[Saved], document: dict[str, Any]) -> list[Comparison]:
    """Each run of `document` against the old one with its GPU and settings."""
    found = []
    for new in msgspec.convert(document, _Document).runs:
        name = words.printable(" with ".join(filter(None, [new.gpu, ", ".join(new.settings)])))
        old = next((each for each in olds if (each.gpu, each.settings) == (new.gpu, new.settings)), None)
        if old and old.is_complete and new.is_complete:
            found.append(_compare(f"against the baseline, on {name}", old, new))
        else:
            note = f"A run on {name} is incomplete" if old else f"The baseline has no run on {name}"
            found.append(Comparison(name, [], None, f"{note}, so nothing is compared."))
    return found


def _compare(title: str, old: Saved, new: Saved) -> Comparison:
    if old.operators is None:
        rows = [_row("kernels, each alone", old.kernel_us, new.kernel_us)]
        rows += _changes([*old.kernels], [*new.kernels], new.kernel_us)
        note = "The baseline is from a release that had no timeline, so only the kernels are compared."
        return Comparison(title, rows, _slowdown(old.kernel_us, new.kernel_us), note)
    totals = {"end to end": (old.end_to_end_us, new.end_to_end_us)}
    if old.step_us and new.step_us:
        totals["a step of the optimizer"] = old.step_us, new.step_us
    rows = [_row(label, *times) for label, times in totals.items()]
    if any(peaks := (old.memory.peak_bytes, new.memory.peak_bytes)):
        change = (f"{peaks[1] / peaks[0] - 1:+.1%}",) if peaks[0] else ()
        rows.append(
            Row("peak memory in use", "", [Cell(terminal.size(peaks[0])), Cell(terminal.size(peaks[1]), change)])
        )
    rows += _changes(old.operators, new.operators or [], new.end_to_end_us)
    rows += [row._replace(remark="module") for row in _changes(old.modules, new.modules, new.end_to_end_us)]
    return Comparison(title, rows, max(_slowdown(*times) for times in totals.values()))


def _slowdown(old_us: float, new_us: float) -> float:
    return round(new_us / old_us - 1, 9) if old_us else float("inf") if new_us else 0.0


def _changes(old: list[_Part], new: list[_Part], whole_us: float) -> list[Row]:
    before, after = Counter[str](), Counter[str]()
    for times, parts in ((before, old), (after, new)):
        for each in parts:
            times.update({each.name: each.time_us})
    changes = {name: abs(after[name] - before[name]) for name in before | after}
    names = sorted((name for name in changes if changes[name] > _LEAST_CHANGE * whole_us), key=lambda n: -changes[n])
    return [_row(f"  {words.printable(name)}", before[name], after[name]) for name in names[:_MOST_CHANGES]]


def _row(label: str, old_us: float, new_us: float) -> Row:
    change = words.change(new_us, old_us) if old_us and new_us else "new" if new_us else "gone" if old_us else ""
    return Row(label, "", [Cell(words.duration(old_us)), Cell(words.duration(new_us), (change,))])
