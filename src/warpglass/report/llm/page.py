"""Serving estimates as one HTML page that needs nothing else, with its charts in the units of their drawings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from warpglass.llm.memory import gibibytes
from warpglass.report.llm import text
from warpglass.report.llm.document import Json
from warpglass.report.profile.page import templates
from warpglass.report.profile.roofline import BOTTOM, LEFT, RIGHT, TOP, Axis
from warpglass.report.profile.words import counted, figure, scaled

_MOST_SECTIONS = 24

_COLOURS = 8
_MARGIN = 1.15


class Point(NamedTuple):
    x: float
    y: float
    hint: str
    radius: float = 3.5
    label: str = ""


class Series(NamedTuple):
    """Points, and the corners of a line."""

    label: str
    colour: str
    points: Sequence[Point] = ()
    line: Sequence[tuple[float, float]] = ()
    dashed: bool = False


class Chart(NamedTuple):
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]


class Segment(NamedTuple):
    kind: str
    percent: float
    hint: str


def page(document: Json) -> str:
    return rendered("serving.html", study=document, sections=text.served(document["cases"])[:_MOST_SECTIONS])


def rendered(template: str, **values: object) -> str:
    charts = {"frontier": frontier, "roofline": roofline, "memory_bars": memory_bars}
    return templates().get_template(template, globals={"groups": {}, "charts": charts, "text": text}).render(**values)


def _axes(xs: Sequence[float], ys: Sequence[float]) -> tuple[Axis, Axis]:
    x = Axis(min(xs) / _MARGIN, max(xs) * _MARGIN, LEFT, RIGHT)
    return x, Axis(min(ys) / _MARGIN, max(ys) * _MARGIN, BOTTOM, TOP)


def frontier(cases: Sequence[Json]) -> Chart | None:
    """One line for each deployment, with a larger point for each load that was asked about."""
    if not (served := text.served(cases)):
        return None
    speeds = [each for _, case in served for each in (*case["frontier"], case["serving"])]
    x, y = _axes([1000 / each["tpot_ms"] for each in speeds], [each["tokens_per_s_per_gpu"] for each in speeds])

    def point(label: str, each: Json, radius: float) -> Point:
        clients = f", {counted(each['concurrency'], 'client')}" if each["concurrency"] else ""
        times = f"{text.time(each['ttft_ms'])} to the first token, {text.time(each['tpot_ms'])} a token"
        hint = f"{label}{clients}: {times}, {figure(each['tokens_per_s_per_gpu'])} tokens/s a GPU"
        return Point(x.at(1000 / each["tpot_ms"]), y.at(each["tokens_per_s_per_gpu"]), hint, radius)

    series: dict[str, Series] = {}
    for label, case in served:
        name = label.partition(", ")[0]
        if name not in series:
            points = [point(name, each, 2) for each in case["frontier"]]
            line = [(each.x, each.y) for each in points]
            series[name] = Series(name, f"c{len(series) % _COLOURS}", points, line, case["projection"])
        series[name] = series[name]._replace(points=[*series[name].points, point(name, case["serving"], 7)])
    return Chart("tokens/s for each user", "tokens/s for each GPU", x.ticks(), y.ticks(), list(series.values()))


def roofline(case: Json) -> Chart:
    """Each operator that multiplies, with an area that is its share of its step."""
    bandwidth, peaks = case["roofline"]["bytes_per_s"], case["roofline"]["flops_per_s"]
    placed = {
        kind: [
            (each["name"], each["flops"] / each["bytes"], 1000 * each["flops"] / each["ms"], each["ms"] / step["ms"])
            for each in step["operators"]
            if each["flops"]
        ]
        for kind, step in case["steps"].items()
    }
    _, intensities, rates, _ = zip(*(each for operators in placed.values() for each in operators), strict=True)
    roof = max(peaks.values())
    x, y = _axes([*intensities, 3 * roof / bandwidth, min(peaks.values()) / bandwidth], [*rates, roof])
    least = max(10.0**x.low, 10.0**y.low / bandwidth)
    series = [
        Series(
            f"{kind.upper()} {scaled(peak, 'FLOP/s')}" + (f" and {scaled(bandwidth, 'B/s')}" if peak == roof else ""),
            "ink" if peak == roof else "faint",
            line=[(x.at(least), y.at(least * bandwidth)), (x.at(peak / bandwidth), y.at(peak)), (RIGHT, y.at(peak))],
        )
        for kind, peak in sorted(peaks.items(), key=lambda item: item[1])
    ]
    for colour, (kind, operators) in enumerate(placed.items()):
        largest = max(share for *_, share in operators)
        points = [
            Point(
                *(x.at(intensity), y.at(rate), f"{name}: {figure(intensity)} FLOP/byte, {scaled(rate, 'FLOP/s')}"),
                round(3 + 10 * share**0.5, 1),
                name if share == largest else "",
            )
            for name, intensity, rate, share in operators
        ]
        series.append(Series(kind, f"c{colour}", points))
    return Chart("FLOP/byte", "FLOP/s", x.ticks(), y.ticks(), series)


def memory_bars(cases: Sequence[Json]) -> dict[str, tuple[list[Segment], str]]:
    """Each deployment's segments, to one scale, and its total. What does not fit juts out."""
    widest = max(case["memory"]["total_bytes"] - min(0, case["memory"]["kv_bytes"]) for case in cases)
    bars = {}
    for label, case in text.labelled(cases):
        memory = case["memory"]
        short = max(0, -memory["kv_bytes"])
        sizes = [
            *(("reserve", name, size) for name, size in memory["reserves_bytes"].items()),
            ("activations", "activations", memory["activations_bytes"]),
            ("weights", "weights", memory["weights_bytes"] - short),
            ("short", "too much", short),
            ("cache", "KV cache", memory["kv_bytes"]),
        ]
        segments = [
            Segment(kind, round(100 * size / widest, 2), f"{name}: {gibibytes(size)}")
            for kind, name, size in sizes
            if size > 0
        ]
        bars[label.partition(", ")[0]] = (segments, gibibytes(memory["total_bytes"]))
    return bars
