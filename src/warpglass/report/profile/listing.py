"""Source and PTX, each line with what it cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

from pygments.lexers import get_lexer_by_name
from pygments.token import Token, is_token_subtype

from warpglass.report.profile import words
from warpglass.report.profile.analysis import Place, summed
from warpglass.report.profile.summary import Summary
from warpglass.timing.result import PtxLine

_CONTEXT = 5
_LONGEST_LINE = 240
_MOST_PTX_LINES = 3000
_MOST_SASS_LINES = 6
_STYLES = {"comment": Token.Comment, "keyword": Token.Keyword, "number": Token.Number, "string": Token.String}

Tokens = list[tuple[str, str]]


class Line(NamedTuple):
    """`place` ties a source line to its PTX. `stalls` has shares of the hottest line's cycles, by reason."""

    number: int
    tokens: Tokens
    place: int | None = None
    share: float = 0.0
    stalls: Sequence[tuple[str, float]] = ()
    instructions: float = 0.0
    notes: Sequence[str] = ()
    follows_gap: bool = False


class Listing(NamedTuple):
    title: str
    lines: list[Line]
    remark: str = ""


class Listings:
    def __init__(self, summary: Summary) -> None:
        self._analysis, self._advice = summary.analysis, summary.advice
        self._groups = summary.analysis.by_place()
        self.places = {place: index for index, place in enumerate(self._groups)}

    @property
    def sources(self) -> list[Listing]:
        """The costliest file first."""
        files: dict[str, float] = {}
        for place, lines in self._groups.items():
            if not place.is_ptx:
                files[place.file] = files.get(place.file, 0) + _cycles(lines)
        return [self._source(file) for file in sorted(files, key=lambda file: -files[file])]

    def _source(self, file: str) -> Listing:
        text = self._analysis.file_text(file)
        numbers = {place.line for place in self._groups if place.file == file and not place.is_ptx}
        near = {n + offset for n in numbers for offset in range(-_CONTEXT, _CONTEXT + 1) if 0 < n + offset <= len(text)}
        tokens, shown = _highlighted(file, text), sorted(numbers | near)
        hottest = max(map(_cycles, self._groups.values()))
        lines = []
        for index, number in enumerate(shown):
            place = Place(file, number)
            line = self._costed(number, tokens[number - 1] if number in near else [], self._groups.get(place), hottest)
            notes = [each.finding.replace(f" at {place}", " here") for each in self._advice if each.place == place]
            lines.append(line._replace(notes=notes, follows_gap=index > 0 and shown[index - 1] != number - 1))
        return Listing(words.file_name(file), lines, "" if text else "the file cannot be read here")

    @property
    def ptx(self) -> Listing:
        """The lines that ran, with their labels and their SASS. Of a very long kernel, the costliest."""
        ran = sorted(self._analysis.profile.ptx_lines, key=lambda line: -line.counts.cycles)
        remark = f"the {_MOST_PTX_LINES:,} costliest of {len(ran):,} lines" if len(ran) > _MOST_PTX_LINES else ""
        shown = sorted(ran[:_MOST_PTX_LINES], key=lambda line: line.line)
        return Listing("PTX", list(self._ptx(shown, hottest=_cycles(ran[:1]))), remark)

    def _ptx(self, ran: list[PtxLine], hottest: float) -> Iterator[Line]:
        previous = ran[0].line - 1 if ran else 0
        for line in ran:
            for number in range(max(previous + 1, line.line - _CONTEXT), line.line):
                if (text := self._analysis.ptx_text(number).partition("//")[0].strip()).endswith(":"):
                    yield Line(number, [("comment", words.clipped(text, _LONGEST_LINE))])
            sass = [words.clipped(words.printable(each), _LONGEST_LINE) for each in line.sass[:_MOST_SASS_LINES]]
            sass += [f"and {len(line.sass) - len(sass)} more"] * (len(line.sass) > len(sass))
            tokens = _instruction(words.clipped(self._analysis.ptx_text(line.line), _LONGEST_LINE))
            yield self._costed(line.line, tokens, [line], hottest)._replace(notes=sass)
            previous = line.line

    def _costed(self, number: int, tokens: Tokens, group: list[PtxLine] | None, hottest: float) -> Line:
        if not group:
            return Line(number, tokens)
        counts, place = summed(group), self.places[self._analysis.place(group[0])]
        stalls = [(reason, each / hottest) for reason, each in counts.stall_cycles.items() if each > hottest / 200]
        return Line(number, tokens, place, _cycles(group) / self._analysis.warp_cycles, stalls, counts.instructions)


def _cycles(lines: list[PtxLine]) -> float:
    return sum(line.counts.cycles for line in lines)


def _instruction(text: str) -> Tokens:
    parts = text.split(" ")
    at = int(text.startswith("@") and len(parts) > 1)
    guard = "".join(f"{part} " for part in parts[:at])
    return [("", guard), ("keyword", parts[at]), ("", f" {' '.join(parts[at + 1 :])}")]


def _highlighted(file: str, text: list[str]) -> list[Tokens]:
    lexer = get_lexer_by_name("python" if PureWindowsPath(file).suffix == ".py" else "cuda", stripnl=False)
    lines: list[Tokens] = [[]]
    for kind, value in lexer.get_tokens("".join(f"{words.clipped(line, _LONGEST_LINE)}\n" for line in text)):
        style = next((name for name, family in _STYLES.items() if is_token_subtype(kind, family)), "")
        first, *others = value.split("\n")
        lines[-1].append((style, first))
        lines += [[(style, other)] for other in others]
    return lines
