"""All that the checked launches of a program showed, with one entry for each cause."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from warpglass.check.causes import cause_keys
from warpglass.check.findings import Finding, Report
from warpglass.report.findings.suppressions import Suppression
from warpglass.report.profile.sources import source_lines
from warpglass.report.profile.words import printable
from warpglass.toolchain.names import readable_names

Place = tuple[str, int]
_Reader = Callable[[str, str], Sequence[str]]  # a file's lines, from its name and that of the PTX


@dataclass
class Cause:
    """`finding` is the first sighting, with the count of all. `text` has its lines as they read at that time."""

    finding: Finding
    kernel: str
    is_note: bool
    suppression: Suppression | None
    launched_from: Place | None
    text: dict[Place, str] = field(default_factory=dict)
    launches: int = 1


@dataclass
class Ledger:
    """`folder` is where the program began, and what paths are shown from. It may move on."""

    suppressions: Sequence[Suppression] = ()
    folder: Path = field(default_factory=Path.cwd)
    causes: list[Cause] = field(default_factory=list)
    launches: int = 0
    operations: int = 0  # copies, memsets and library operators
    stopped: int = 0  # launches that a fault or a deadlock ended
    caveats: set[str] = field(default_factory=set)
    _used: set[Suppression] = field(default_factory=set)
    _by_token: dict[Hashable, list[Cause]] = field(default_factory=dict)
    _by_key: dict[Hashable, Cause] = field(default_factory=dict)

    def add(self, report: Report, ptx: str, launched_from: Place | None = None) -> None:
        self.launches += 1
        self.stopped += not report.completed
        self.add_findings(report, ptx, launched_from)

    def add_findings(self, report: Report, ptx: str, launched_from: Place | None, token: Hashable = None) -> None:
        """With a `token`, they can be withdrawn."""
        self.caveats.update(report.caveats)
        lines_of = cache(lambda file, ptx_file: ptx.split("\n") if file == ptx_file else source_lines(file, ptx_file))
        for is_note, findings in enumerate([report.findings, report.notes]):
            for finding in findings:
                covering = [each for each in self.suppressions if each.covers(finding, report.kernel)]
                self._used.update(covering)
                suppression = covering[0] if covering else None
                cause = self._merge(Cause(finding, report.kernel, bool(is_note), suppression, launched_from), lines_of)
                if token is not None:
                    self._by_token.setdefault(token, []).append(cause)

    def withdraw(self, token: Hashable) -> None:
        for cause in self._by_token.pop(token, ()):
            cause.finding, cause.launches = replace(cause.finding, count=cause.finding.count - 1), cause.launches - 1

    def _merge(self, new: Cause, lines_of: _Reader) -> Cause:
        name = readable_names(new.kernel)[-1]  # the instances of a template share their lines, and so their causes
        keys = [(name, new.is_note, new.suppression, key) for key in cause_keys(new.finding)]
        if known := next((self._by_key[key] for key in keys if key in self._by_key), None):
            known.finding = replace(known.finding, count=known.finding.count + new.finding.count)
            known.launches += 1
            return known
        new.text = _text_of(new.finding, lines_of)
        self._by_key |= dict.fromkeys(keys, new)
        self.causes.append(new)
        return new

    @property
    def findings(self) -> list[Cause]:
        return [cause for cause in self.causes if cause.launches and not cause.is_note and not cause.suppression]

    @property
    def notes(self) -> list[Cause]:
        return [cause for cause in self.causes if cause.is_note and not cause.suppression]

    @property
    def suppressed(self) -> list[Cause]:
        return [cause for cause in self.causes if cause.launches and cause.suppression]

    @property
    def unused(self) -> list[Suppression]:
        return [each for each in self.suppressions if each not in self._used]

    def shown(self, file: str) -> str:
        """Relative, if it is under the folder."""
        path = Path(os.path.normpath(file))
        return str(path.relative_to(self.folder)) if path.is_relative_to(self.folder) else file


def _text_of(finding: Finding, lines_of: _Reader) -> dict[Place, str]:
    text = {}
    for side in finding.all_sides:
        for file, line in [(side.file, side.line), *side.inlined]:
            lines = lines_of(file, side.ptx_file)
            if 0 < line <= len(lines):
                text[file, line] = printable(lines[line - 1].strip())
    return text
