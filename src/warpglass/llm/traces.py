"""Requests from a CSV or JSON Lines file, with numbers and times as spreadsheets and logs spell them.

Each row under the header is a request, an error, or counted in the label. What could mean two things is refused.
"""

from __future__ import annotations

import csv
import functools
import io
import json
import math
import os
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from dateutil import parser, tz

from warpglass.errors import Error, located
from warpglass.files.text import read
from warpglass.llm.checks import chosen, real
from warpglass.llm.workload import MOST_REQUESTS, MOST_TOKENS, Block, Request, Workload, clients

TIME_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86400.0}

_MOST_BYTES = 512 << 20
_MOST_TITLE_LINES = 30
_LONGEST_RUN_S = 1e9
_COUNT = r"(tokens?|length|len|tokencount)"
_COLUMNS = {
    "input_tokens": re.compile(rf"(num)?(input|prompt|context|request|prefill){_COUNT}|input|isl"),
    "output_tokens": re.compile(rf"(num)?(output|completion|generated|response|decode){_COUNT}|output|osl"),
    "arrival_s": re.compile(r"(arrival|arrivaltime|arrivedat|timestamp|time|created)(s|sec|seconds|ms|us|ns)?"),
    "date": re.compile("date|day"),
    "hash_ids": re.compile("hashids|blockhashes"),
}
_WANTED = "it needs input_tokens and output_tokens, and for times arrival_s"
_TOTAL = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)
_REMARK = re.compile(r"\s*(#|//|```)")
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]\ufeff]|(?:#|//|```).*)*+")
_SPREADSHEET_DAYS = range(40_000, 55_000)  # the years 2009 to 2050
_BLOCK_TOKENS = (512, *(1 << power for power in range(15)))  # Mooncake's first

_PADDING = re.compile(r"[\s'\u2019_\u200b]")
_NUMBER = r"[+-]?(?:[0-9]*|[1-9][0-9]{{0,2}}(?:{0}[0-9]{{2,3}})*{0}[0-9]{{3}})(?:{1}[0-9]*)?(?:[eE][+-]?[0-9]{{1,3}})?"
_NUMBERS = {".": re.compile(_NUMBER.format(",", r"\.")), ",": re.compile(_NUMBER.format(r"\.", ","))}
_DAY_AND_MONTH = re.compile(r"([0-9]{1,2})([./-])([0-9]{1,2})\2[0-9]{2,4}\b")
_MINUTES = re.compile(r"[0-9]{1,2}:[0-9]{2}[.,][0-9]+")  # as spreadsheets show a time with a fraction
_NO_DATE = datetime(1900, 1, 1)
_HOUR = 3600


@dataclass
class _Table:
    """`columns` has the cells under each key of `_COLUMNS`, and `names` what the file calls those that it has."""

    marks: str = "."
    """The decimal marks that are equally likely."""
    unit: str | None = None
    lines: list[int] = field(default_factory=list)
    columns: dict[str, list[str]] = field(default_factory=lambda: {key: [] for key in _COLUMNS})
    names: dict[str, str] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)

    def add(self, line: int, row: dict[str, str]) -> None:
        self.lines.append(line)
        for key, column in self.columns.items():
            column.append(row.get(key, ""))

    def parsed(self, key: str, parse: Callable[[str], float]) -> list[float]:
        values: list[float] = []
        try:
            values.extend(map(parse, self.columns[key]))
        except (ValueError, OverflowError) as error:
            raise self.error(key, len(values), str(error)) from None
        return values

    def error(self, key: str, row: int, reason: str) -> Error:
        problem = f"is {reprlib.repr(cell)}, {reason}" if (cell := self.columns[key][row]) else "is empty"
        return Error(f"line {self.lines[row]}: {self.names[key][:40]} {problem}")


def read_trace(
    path: str | os.PathLike[str],
    *,
    concurrency: int | None = None,
    time_unit: str | None = None,
    prefix_hit_rate: float | None = None,
) -> Workload:
    """Requests come at their own times, or with `concurrency` in their order from that many clients.

    Those with no output, which logs keep for failures, are left out. A `prefix_hit_rate` replaces any block hashes.
    """
    text = read(path, _MOST_BYTES, "a trace saved as CSV or JSON Lines")
    with located(os.fspath(path)):
        is_json = text.startswith("{", _skip(text, 0))
        table = _json_table(text) if is_json else _csv_table(text)
        if not 0 < len(table.lines) <= MOST_REQUESTS:
            raise Error(f"it has {len(table.lines):,} requests, and a trace has 1 to {MOST_REQUESTS:,}")
        if concurrency is None and "arrival_s" not in table.names:
            raise Error("it has no column of times, such as arrival_s; add one, or give a concurrency")
        requests = _requests(table, time_unit)
        kept = sorted((row for row, each in enumerate(requests) if each[1]), key=lambda row: requests[row].arrival_s)
        if not kept:
            raise Error("none of its requests has any output")
    table.left_out["with no output"] = len(requests) - len(kept)
    requests, label = [requests[row] for row in kept], f"a trace of {len(kept):,} requests"
    blocks: list[tuple[Block, ...]] = []
    if "hash_ids" in table.names and prefix_hit_rate is None:
        size, blocks = _blocks(requests, [table.columns["hash_ids"][row] for row in kept])
        label += f" in blocks of {size:,} tokens"
    label += "".join(f", less {count:,} {reason}" for reason, count in table.left_out.items() if count)
    if concurrency is not None:
        concurrency, label = clients(concurrency), f"{label}, at concurrency {concurrency:,}"
    hit_rate = real("prefix_hit_rate", prefix_hit_rate or 0, 0, 1)
    return Workload(tuple(requests), concurrency, label, tuple(blocks), hit_rate)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z]", "", re.sub("[\u00b5\u03bc]", "u", name.lower()))


def _columns(names: Iterable[str]) -> dict[str, list[int]]:
    plain = list(map(_plain, names))
    found = {key: [at for at, name in enumerate(plain) if known.fullmatch(name)] for key, known in _COLUMNS.items()}
    return {key: places for key, places in found.items() if places}


def _header(names: Sequence[str]) -> dict[str, int] | None:
    found = _columns(names)
    if "input_tokens" not in found or "output_tokens" not in found:
        return None
    for key, places in found.items():
        exact = [at for at in places if _plain(names[at]) == _plain(key)] or places
        if len(exact) > 1:
            raise Error(f"both {names[exact[0]][:40]!r} and {names[exact[1]][:40]!r} could be {key}; keep one")
        found[key] = exact
    return {key: places[0] for key, places in found.items()}


def _csv_table(text: str) -> _Table:
    """The delimiter is the one that finds a header."""
    lines = io.StringIO(text)
    for _, (number, line) in zip(range(_MOST_TITLE_LINES), enumerate(lines, 1), strict=False):
        for delimiter in ",;\t|":
            names = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            if header := _header(names):
                table = _Table(
                    "." if delimiter == "," else ".,", names={key: names[at].strip() for key, at in header.items()}
                )
                csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # A cell may hold a whole prompt.
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
                try:
                    _add_rows(table, ((number + reader.line_num, row) for row in reader), names, header)
                except csv.Error as error:
                    start = (table.lines or [number])[-1] + 1
                    raise Error(f"line {start} or a later one has a quotation mark out of place: {error}") from None
                return table
    first = text.strip().partition("\n")[0]
    if len(missing := {"input_tokens", "output_tokens"} - set(_columns(re.split(r"[,;\t|]", first)))) == 1:
        raise Error(f"it has no column {missing.pop()}")
    raise Error(f"no header was found in {reprlib.repr(first)} or below it; {_WANTED}" if first else "it is empty")


def _add_rows(table: _Table, rows: Iterable[tuple[int, list[str]]], names: list[str], header: dict[str, int]) -> None:
    """A remark has no count, and a row of totals no time, so neither can be a request."""
    for line, row in rows:
        if not (filled := [cell.strip() for cell in row if cell.strip()]):
            continue
        picked = {key: row[at].strip().removeprefix("=").strip('"') for key, at in header.items() if at < len(row)}
        has_count = any(_is_number(picked.get(key, "")) for key in ("input_tokens", "output_tokens"))
        if not has_count and (row == names or _REMARK.match(filled[0])):
            table.left_out["of remarks or headings"] += 1
        elif _TOTAL.fullmatch(filled[0]) and not re.search("[0-9]", picked.get("arrival_s", "")):
            table.left_out["of totals"] += 1
        elif table.left_out["of totals"] and "arrival_s" not in header:
            raise Error(f"a row above line {line} may be a request or a total; give it another label, or remove it")
        elif any(cell.strip() for cell in row[len(names) :]):
            raise Error(f"line {line} has {len(row)} cells and the header {len(names)}; is a comma not in quotes?")
        else:
            table.add(line, picked)


def _skip(text: str, at: int) -> int:
    gap = _BETWEEN_OBJECTS.match(text, at)
    return gap.end() if gap else at


def _json_table(text: str) -> _Table:
    """One object a line; or an array, or objects over several lines, as formatters leave them."""
    decoder, header_of, table, at, line = json.JSONDecoder(), functools.cache(_header), _Table(), 0, 1
    while (start := _skip(text, at)) < len(text):
        line += text.count("\n", at, start)
        table.left_out["of remarks"] += len(re.findall(r"^\s*(#|//)", text[at:start], re.MULTILINE))
        try:
            record, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise Error(f"line {line} is not valid JSON: {getattr(error, 'msg', 'it is too deep or long')}") from None
        fields = _flattened(record)
        if not (header := header_of(keys := tuple(fields))):
            raise Error(f"line {line} has the keys {reprlib.repr(list(keys))}; {_WANTED}")
        table.names |= {key: keys[place] for key, place in header.items()}
        table.add(line, {key: str(fields[keys[place]]) for key, place in header.items()})
        line += text.count("\n", start, at)
    table.unit = "ms" if "hash_ids" in table.names else None  # Mooncake's traces count milliseconds.
    return table


def _flattened(record: Any) -> dict[str, Any]:
    """With the counts that an API's response keeps under `usage`."""
    if not isinstance(record, dict):
        return {}
    usage = record.get("usage")
    return record | usage if isinstance(usage, dict) else record


def _requests(table: _Table, time_unit: str | None) -> list[Request]:
    clock, dates = table.columns["arrival_s"], table.columns["date"]
    is_numeric = _is_number(clock[0])
    numbers = _numbers(table, ["input_tokens", "output_tokens", *["arrival_s"] * is_numeric])
    if is_numeric:
        times = numbers["arrival_s"]
        if len(set(dates)) > 1 and max(times) <= TIME_UNITS["days"] and times != sorted(times):
            raise Error(f"its times may count from the start of each {table.names['date'][:40]}; make them one column")
        first, scale = min(times), _seconds_per_unit(table, time_unit, times)
        times = [(time - first) * scale for time in times]
    elif "arrival_s" in table.names:
        if re.match(r"[0-9]{1,2}:", clock[0]):
            clock[:] = [f"{date} {time}".strip() if time else "" for date, time in zip(dates, clock, strict=True)]
        times = _moments(table)
    else:
        times = [0.0] * len(clock)
    start = min(times)
    if not all(map(math.isfinite, times)) or max(times) - start > _LONGEST_RUN_S:
        raise Error(f"its times span more than 30 years; check {table.names['arrival_s'][:40]} and its unit")
    rows = zip(numbers["input_tokens"], numbers["output_tokens"], times, strict=True)
    return [Request(max(1, int(prompt)), int(answer), round(time - start, 6)) for prompt, answer, time in rows]


def _numbers(table: _Table, keys: list[str]) -> dict[str, list[float]]:
    """They are read with each decimal mark. Of two readings that make sense and differ, neither is taken."""

    def read_with(mark: str, key: str, cell: str) -> float:
        value = _number(cell, mark)
        if key != "arrival_s" and (not 0 <= value <= MOST_TOKENS or value % 1):
            raise ValueError(f"but must be a whole number from 0 to {MOST_TOKENS:,}")
        return value

    readings, errors = list[dict[str, list[float]]](), []
    for mark in ".,":
        if not readings or mark in table.marks:
            try:
                readings.append({key: table.parsed(key, functools.partial(read_with, mark, key)) for key in keys})
            except Error as error:
                errors.append(error)
    if not readings:
        raise errors[0]
    for key in keys:
        for row, (one, other) in enumerate(zip(readings[0][key], readings[-1][key], strict=True)):
            if one != other:
                raise table.error(key, row, "whose mark may be a decimal point or group thousands; save it ungrouped")
    return readings[0]


def _seconds_per_unit(table: _Table, stated: str | None, times: list[float]) -> float:
    """As stated, as the column's name has it, or as the size of a Unix time shows; else seconds."""
    named = _COLUMNS["arrival_s"].fullmatch(_plain(table.names["arrival_s"]))
    if unit := stated or (named and named[2]) or table.unit:
        return chosen("time unit", unit, TIME_UNITS, {"sec": "s", "seconds": "s"})
    if _SPREADSHEET_DAYS.start < min(times) <= max(times) < _SPREADSHEET_DAYS.stop:
        raise Error("its times may be seconds or a spreadsheet's dates; state the time unit, s or days")
    return next((scale for scale in TIME_UNITS.values() if scale <= 1 and 1e9 < min(times) * scale < 1e10), 1)


def _blocks(requests: Sequence[Request], listed: Sequence[str]) -> tuple[int, list[tuple[Block, ...]]]:
    """The size of a block, as the numbers of hashes show it, and each request's blocks."""
    hashes = [re.findall(r"([\w-]+)(?:\.0\b)?", cell) if cell != "None" else [] for cell in listed]
    counts = {(request.input_tokens, len(own)) for request, own in zip(requests, hashes, strict=True) if own}
    fitting = (size for size in _BLOCK_TOKENS if all(abs(count * size - tokens) < size for tokens, count in counts))
    size, keys, blocks = next(fitting, _BLOCK_TOKENS[0]), dict[tuple[int, str, int], int](), []
    for request, own in zip(requests, hashes, strict=True):
        key, made = -1, list[Block]()
        for start, name in zip(range(0, request.input_tokens, size), own, strict=False):
            tokens = min(size, request.input_tokens - start)
            made.append((key := keys.setdefault((key, name, tokens), len(keys)), tokens))
        blocks.append(tuple(made))
    return size, blocks


def _is_number(cell: str) -> bool:
    return any(map(str.isdigit, cell)) and any(form.fullmatch(_PADDING.sub("", cell)) for form in _NUMBERS.values())


def _number(cell: str, mark: str) -> float:
    """With that decimal mark, and the other one between thousands."""
    if cell.isdecimal():
        return float(cell)
    if not _is_number(cell):
        raise ValueError("which is not a number")
    if not _NUMBERS[mark].fullmatch(text := _PADDING.sub("", cell)):
        raise ValueError(f"but other numbers here have {mark!r} as their decimal mark")
    return float(text.replace("," if mark == "." else ".", "").replace(",", "."))


def _moments(table: _Table) -> list[float]:
    """Seconds, from dates with times or from times alone."""
    cells, days_first, zones = table.columns["arrival_s"], _days_first(table), set[str]()

    def zone(name: str | None, offset: int | None) -> tz.tzoffset:
        zones.update([name] if name and offset is None else [])
        if len(zones) > 1:
            raise ValueError("whose time zone differs from an earlier one; save offsets, such as +02:00")
        return tz.tzoffset(name, offset or 0)

    def seconds(cell: str) -> float:
        try:
            parsed = datetime.fromisoformat(cell)
        except ValueError:
            if len(cell) > 80 or not re.search(r"[0-9]:[0-9]|[0-9]{4}|[0-9]/[0-9]+/", cell):
                raise ValueError("which is neither a number nor a time such as 2025-01-31 12:00:00.5") from None
            text, first = "0:" + cell if _MINUTES.fullmatch(cell) else cell, days_first and not cell[:4].isdigit()
            try:
                parsed = parser.parse(text, default=_NO_DATE, dayfirst=first, tzinfos=zone)
            except parser.ParserError:
                raise ValueError("which is no time such as 2025-01-31 12:00:00.5") from None
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()

    times = table.parsed("arrival_s", seconds)
    for row in range(1, len(times)):
        if (times[row] < 0) != (times[0] < 0):
            raise table.error(
                "arrival_s", row, "but the first time here has " + ("no date" if times[0] < 0 else "a date")
            )
        if times[0] < 0 and times[row - 1] - times[row] > (_HOUR / 2 if _MINUTES.fullmatch(cells[row]) else 12 * _HOUR):
            reason = "which may be earlier than the row before, or after the clock came round; add dates"
            raise table.error("arrival_s", row, reason)
    return times


def _days_first(table: _Table) -> bool:
    """Whether dates such as 01/02/2024 start with the day. It does not matter if they are all the same."""
    cells = table.columns["arrival_s"]
    found = {match[0]: (row, match) for row, cell in enumerate(cells) if (match := _DAY_AND_MONTH.match(cell))}
    month_second = [row for row, match in found.values() if int(match[1]) > 12 or match[2] == "."]
    day_second = [row for row, match in found.values() if int(match[3]) > 12]
    if len(found) > 1 and bool(month_second) == bool(day_second):
        row = day_second[0] if day_second else min(row for row, _ in found.values())
        raise table.error("arrival_s", row, "which may start with the day or with the month; save dates as 2025-01-31")
    return bool(month_second)
