"""A schedule's launches, as bars on one axis of time."""

from __future__ import annotations

from warpglass.hardware.spec import BASES
from warpglass.timing.overlap import model

_BAR_COLUMNS = 40


def _bar(span: model.LaunchSpan, total_us: float) -> str:
    first, last = (round(time / total_us * _BAR_COLUMNS) for time in (span.start_us, span.end_us))
    first = min(first, _BAR_COLUMNS - 1)
    return f"|{' ' * first + '#' * max(last - first, 1):{_BAR_COLUMNS}}|"


def _row(span: model.LaunchSpan, total_us: float) -> list[str]:
    times = (f"{time:.1f}" for time in (span.start_us, span.end_us, span.waiting_us))
    return [span.kernel, str(span.gpu), str(span.stream), *times, f"{span.link_bytes:,}", _bar(span, total_us)]


class ScheduleProfile(model.ScheduleProfile):
    """Printing it gives a chart of the launches."""

    def __str__(self) -> str:
        rows = [["kernel", "GPU", "stream", "start us", "end us", "waits us", "NVLink bytes", ""]]
        rows += [_row(span, self.time_us) for span in self.launches]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"{self.time_us:.1f} us on {self.spec.name}"]
        for name, *cells in rows:
            lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip())
        return "\n".join([*lines, f"Each launch's own time rests on {BASES[self.spec.basis]}.", *self.notes])
