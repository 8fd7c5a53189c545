"""Runs a launch under the checker, and gives its report as a user meets it."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from warpglass.check import findings
from warpglass.check.checker import Checker, run_checked
from warpglass.errors import LaunchError
from warpglass.runtime.launches import KernelLaunch

if TYPE_CHECKING:
    from warpglass.report.findings.ledger import Ledger


@dataclass(frozen=True)
class Report(findings.Report):
    """Printing it gives each finding with its source lines and its mend."""

    ptx: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        from warpglass.report import terminal
        from warpglass.report.findings import text

        return terminal.plain(self.__rich__(), text.WIDTH)

    def __rich__(self) -> Any:
        from warpglass.report.findings import text

        return text.render(self._ledger())

    def to_dict(self) -> dict[str, Any]:
        """As `warpglass check --json` writes it, without the program."""
        from warpglass.report.findings.document import document

        return document(self._ledger())

    def _ledger(self) -> Ledger:
        from warpglass.report.findings.ledger import Ledger

        ledger = Ledger()
        ledger.add(self, self.ptx)
        return ledger


def check(launch: KernelLaunch, strict: bool, seed: int | None, after: findings.Report | None) -> Report:
    if not isinstance(after, findings.Report | None):
        raise LaunchError(f"after must be the report of an earlier check, not {type(after).__name__}")
    with closing(Checker(strict, seed, keeps_footprint=after is not None)) as checker:
        fault = run_checked([checker], lambda: [launch.prepare(observer=checker)])
        if not (fault or checker.keeps_footprint or checker.violations()):
            return Report(launch.name, [], [], caveats=checker.caveats, ptx=launch.kernel.ptx)
        from warpglass.check.causes import report_of  # which takes longer to import than a small check takes

        found = report_of(checker, launch.name, fault, after)
    return Report(**{each.name: getattr(found, each.name) for each in fields(found)}, ptx=launch.kernel.ptx)
