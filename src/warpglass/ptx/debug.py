"""Debug information: `.file` and `.loc` become source lines, and sections are skipped."""

from __future__ import annotations

import re

from warpglass.ptx import constants, limits
from warpglass.ptx.lexer import STRING, Kind, Lexer
from warpglass.ptx.syntax import SourceLine

_FILE = re.compile(rf"\.file\s++(\d{{1,18}})\s*+({STRING})(?:\s*+({STRING}))?", re.ASCII)
_PLACE = r"\s++(\d{1,18}\s++\d{1,18}\s++\d{1,18})\b"
_LOC = re.compile(
    rf"\s*+\.loc{_PLACE}(?:\s*+,\s*+function_name\s++[\w$.%]++(?:\s*+\+\s*+\w++)?)?(?:\s*+,\s*+inlined_at{_PLACE})?",
    re.ASCII,
)
_INLINE_ASM = re.compile(r"// begin inline asm\n(?s:.*?)(?:// end inline asm|\Z)")
_LOC_LINE = re.compile(r"^[ \t]*+\.loc\b[^\n;]*+$", re.MULTILINE)
_ESCAPE = re.compile(rb'\\([0-3][0-7]{2}|[\\"])')
_BRACE = re.compile(r"[{}]")


class SourceMap:
    def __init__(self, text: str) -> None:
        # Compilers put `.file` after the code that refers to it, so these are read ahead.
        self._files = {int(match[1]): _path(match[2], match[3]) for match in _FILE.finditer(text)}
        self._places: dict[tuple[int, ...], tuple[SourceLine | None, int]] = {}  # the latest chain, and its length

    def read_loc(self, text: str, position: int) -> tuple[SourceLine | None, int] | None:
        """If a `.loc` is next in `text`: its line, and where it ends."""
        match = _LOC.match(text, position)
        if match is None:
            return None
        caller, depth = self._caller(_numbers(match[2])) if match[2] else (None, 0)
        place = _numbers(match[1])
        source = self._line(place, caller)
        self._places[place] = (source or caller, depth + 1)
        return source, match.end()

    def _caller(self, place: tuple[int, ...]) -> tuple[SourceLine | None, int]:
        """`inlined_at` names only the nearest call; the rest of the chain is on the last `.loc` of that place."""
        known = self._places.get(place)
        return known if known and known[1] < limits.INLINING_DEPTH else (self._line(place, None), 1)

    def _line(self, place: tuple[int, ...], caller: SourceLine | None) -> SourceLine | None:
        file, line, _ = place
        return SourceLine(self._files[file], line, caller) if line and file in self._files else None


def one_loc_for_inline_asm(text: str) -> str:
    """Newer LLVM counts the source line up for each line of an inline asm, which points past the code that wrote it."""

    def keep_first(asm: re.Match[str]) -> str:
        first = _LOC_LINE.search(asm[0])
        return asm[0][: first.end()] + _LOC_LINE.sub("", asm[0][first.end() :]) if first else asm[0]

    return _INLINE_ASM.sub(keep_first, text)


def skip_annotation(lexer: Lexer) -> bool:
    """Whether a `.file` or a `.pragma` was next."""
    if not lexer.accept(".file"):
        return skip_pragma(lexer)
    constants.count(lexer, "a file number")
    lexer.expect_kind(Kind.STRING, "a file name in quotes")
    if lexer.kind == Kind.STRING:
        lexer.take()
    while lexer.accept(","):
        constants.count(lexer, "a timestamp or a file size")
    return True


def skip_section(lexer: Lexer) -> None:
    """What follows `.section` or `.nv_intermediate_source_section`."""
    while lexer.kind in (Kind.NAME, Kind.DIRECTIVE):
        lexer.take()
    lexer.expect("{")
    depth = 1
    for brace in _BRACE.finditer(lexer.text, lexer.start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            lexer.seek(brace.end())
            return
    lexer.seek(len(lexer.text.rstrip()))
    raise lexer.unexpected("the '}' of a section")


def skip_pragma(lexer: Lexer) -> bool:
    if found := lexer.accept(".pragma"):
        lexer.separated(lambda: lexer.expect_kind(Kind.STRING, "a pragma in quotes"))
        lexer.end_statement()
    return found


def _numbers(place: str) -> tuple[int, ...]:
    return tuple(map(int, place.split()))


def _path(first: str, second: str | None) -> str:
    """Some versions of LLVM write the directory and the name apart."""
    name = _unquote(second or first)
    return name if second is None or name.startswith("/") else f"{_unquote(first)}/{name}"


def _unquote(string: str) -> str:
    escaped = string[1:-1].encode(errors="replace")
    raw = _ESCAPE.sub(lambda match: match[1] if len(match[1]) == 1 else bytes([int(match[1], 8)]), escaped)
    return raw.decode(errors="replace")
