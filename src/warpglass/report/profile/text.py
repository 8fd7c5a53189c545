"""A kernel's or a program's profile in a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from warpglass.report import terminal
from warpglass.report.profile import words
from warpglass.report.profile.roofline import LEVELS
from warpglass.report.profile.runs import Launches, Run
from warpglass.report.profile.summary import Share, Summary
from warpglass.report.program.baseline import Comparison
from warpglass.report.program.overview import Cell, Overview, Row, repeats

WIDTH = 120

_BAR = 16
_LONGEST_CODE = 100
_LEAST_THROUGHPUT = 0.01
_DETAILED = 3
_LISTED = 30
_ROWS = 8


def kernel(summary: Summary, remark: str | None = None) -> RenderableType:
    profile = summary.profile
    throughput = [row for index, row in enumerate(summary.throughput) if row.fraction >= _LEAST_THROUGHPUT or not index]
    hot = [row._replace(detail=words.clipped(row.detail, _LONGEST_CODE) or row.key) for row in summary.hot_lines]
    facts = terminal.table("", "")
    facts.columns[0].style, facts.columns[0].no_wrap = "bold", True
    facts.add_row("range", summary.range)
    if summary.arithmetic:
        facts.add_row("arithmetic", summary.arithmetic)
    facts.add_row("occupancy", summary.occupancy)
    facts.add_row("sampling", " ".join(filter(None, (summary.sampling, remark))))
    facts.add_row("basis", summary.basis)
    return Group(
        Text(f"{summary.kernel} on {summary.gpu}: {words.duration(profile.time_us)}", "bold"),
        Text(summary.launch, "dim"),
        "",
        Text(summary.bottleneck.sentence, "bold cyan"),
        *_advice(summary),
        "",
        _shares({"throughput": throughput, "where warps spend their time": summary.stalls, "hottest lines": hot}),
        _memory(summary),
        "",
        facts,
    )


def _advice(summary: Summary) -> Iterator[RenderableType]:
    for each in summary.advice:
        yield ""
        yield Text(f"! {each.finding}", "bold yellow")
        yield Padding(Text(each.remedy), (0, 0, 0, 2), expand=False)


def _shares(sections: dict[str, list[Share]]) -> RenderableType:
    """The sections' bars line up."""
    width = max((len(row.label) for rows in sections.values() for row in rows), default=0)
    parts: list[RenderableType] = []
    for title, rows in sections.items():
        table = Table.grid(padding=(0, 1))
        table.add_column(width=min(width, 32), overflow="fold")
        table.add_column(justify="right", width=4, no_wrap=True)
        table.add_column(width=_BAR)
        table.add_column(overflow="fold")
        for row in rows:
            bar = ProgressBar(1, row.fraction, _BAR, complete_style="cyan", finished_style="cyan")
            table.add_row(row.label, words.percent(row.fraction), bar, row.detail)
        parts += [Text(title, "bold"), Padding(table, (0, 0, 1, 2), expand=False)] if rows else []
    return Group(*parts)


def _memory(summary: Summary) -> Table:
    table = terminal.table("memory", "read", "written", "hit rate", numeric=range(1, 4))
    table.box, table.padding = None, (0, 3, 0, 0)
    for key, label in LEVELS.items():
        level = summary.profile.memory[key]
        if level.read_bytes or level.written_bytes or key == "dram":
            sizes = (words.scaled(round(size), "B") for size in (level.read_bytes, level.written_bytes))
            table.add_row(f"  {label}", *sizes, "" if level.hit_rate is None else words.percent(level.hit_rate))
    return table


def program(runs: Sequence[Run], comparisons: Sequence[Comparison] = ()) -> RenderableType:
    """The totals come last, where they stay on the screen."""
    overview = Overview(runs, _ROWS)
    parts = list(_kernels(overview))
    for title, rows in overview.tables:
        parts += [_table(title, overview.labels, rows, " "), ""]
    for message, advice in overview.advice:
        parts += [Text(f"! {message}", "bold yellow"), Padding(Text(advice.remedy), (0, 0, 1, 2), expand=False)]
    if any(run.activity.tallies or run.launches for run in runs):
        parts += [_table("the whole program", overview.labels, overview.totals), ""]
    else:
        parts.append("No kernel was profiled.")
    for each in comparisons:
        parts += [_table(each.title, ["baseline", "now"], each.rows), ""] if each.rows else []
    return Group(*parts, *overview.notes, *(each.note for each in comparisons if each.note))


def _kernels(overview: Overview) -> Iterator[RenderableType]:
    """The costliest in full, and then all."""
    shown = [launches for row in overview.kernels if (launches := _first_profiled(row))]
    detailed = shown[:_DETAILED]
    for launches in detailed:
        yield from (kernel(overview.summary(launches), repeats(launches)), "", "")
    for run, label in zip(overview.runs, overview.labels, strict=True):
        if run.trials and not run.base:
            yield from (_table(f"autotuning on {label}", ["a launch"], overview.trials(run)), "")
    if overview.kernels:
        separator = "\n" if len(overview.runs) > 1 else ", "
        yield from (_table("a launch of", overview.labels, overview.kernels[:_LISTED], separator), "")
    if further := list(_further_advice(overview, detailed)):
        yield from (*further, "")
    if len(shown) > len(detailed):
        listed = f" and the first {_LISTED} listed" if len(overview.kernels) > _LISTED else ""
        yield f"Of {len(shown):,} kernels, {len(detailed)} are shown in full{listed}; --kernel chooses others.\n"


def _first_profiled(row: Row) -> Launches | None:
    return next((cell.launches for cell in row.cells if cell.launches), None)


def _further_advice(overview: Overview, detailed: list[Launches]) -> Iterator[RenderableType]:
    """For the other kernels and GPUs: the findings that are new, and what their predictions rest on."""
    said = {(each.kernel, advice.finding) for each in detailed for advice in overview.summary(each).advice}
    bases = {(overview.summary(each).profile.spec, overview.summary(each).basis) for each in detailed}
    for row in overview.kernels[:_LISTED]:
        for run, label, cell in zip(overview.runs, overview.labels, row.cells, strict=True):
            if cell.launches is None or run.base:
                continue
            summary = overview.summary(cell.launches)
            for advice in summary.advice:
                if (cell.launches.kernel, advice.finding) not in said:
                    said.add((cell.launches.kernel, advice.finding))
                    yield Text(f"! {row.label} on {label}: {advice.finding}", "yellow")
            if (summary.profile.spec, summary.basis) not in bases:
                bases.add((summary.profile.spec, summary.basis))
                yield f"{row.label} on {label}: {summary.basis}"


def _table(title: str, labels: list[str], rows: list[Row], separator: str = ", ") -> Table:
    table = terminal.table(title, *labels, numeric=range(1, len(labels) + 1 if separator == " " else 0))
    table.padding = (0, 2, 0, 0)
    for row in rows:
        label = Text.assemble(row.label, (f" ({row.remark})" if row.remark else "", "dim"))
        table.add_row(label, *(_cell(cell, separator) for cell in row.cells))
    return table


def _cell(cell: Cell, separator: str) -> Text:
    remarks = (Text(each if cell.share is None else each.rjust(4)) for each in cell.remarks)
    return Text(separator).join(filter(None, [Text(cell.value, "bold"), *remarks]))
