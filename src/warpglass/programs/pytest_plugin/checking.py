"""`--warpglass-check`: findings fail the test, fixture or import that launched the kernel."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from warpglass.errors import Error
from warpglass.programs import member
from warpglass.programs.checking import ProgramChecker
from warpglass.programs.records import enter_in
from warpglass.report import terminal
from warpglass.report.findings import text
from warpglass.report.findings.ledger import Ledger
from warpglass.report.findings.suppressions import read_suppressions
from warpglass.report.profile.words import counted
from warpglass.runtime.host import host
from warpglass.runtime.options import Settings


class Checking:
    def __init__(self, options: argparse.Namespace, settings: Settings) -> None:
        if options.warpglass_seed is not None and options.warpglass_seed < 0:
            raise Error(f"--warpglass-seed must be 0 or more, not {options.warpglass_seed}")
        self._suppressions = () if options.warpglass_suppress is None else read_suppressions(options.warpglass_suppress)
        checker = partial(ProgramChecker, bool(options.warpglass_strict), options.warpglass_seed)
        self._session, self._folder = member.enter(replace(settings, observers=[checker])), Path.cwd()
        self._unreported, self._totals = Counter[str](), Counter[str]()

    def _findings(self) -> str | None:
        """Since the last call."""
        ledger = Ledger(self._suppressions, self._folder)
        host.finish_work()
        for record in self._session.records():
            enter_in(ledger, record)
        counts = {"launches": ledger.launches, "findings": len(ledger.findings), "suppressed": len(ledger.suppressed)}
        self._unreported.update(counts)
        # A suppression that one test does not need may serve another, so none is listed as unused.
        return terminal.plain(text.render(replace(ledger, suppressions=())), text.WIDTH) if ledger.findings else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            return (yield)
        finally:
            if findings := self._findings():
                pytest.fail(findings, pytrace=False)

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if findings := self._findings():
            report.outcome, report.longrepr = "failed", findings
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if counts := +self._unreported:
            vars(report)["warpglass_counts"] = dict(counts)
        self._unreported.clear()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._totals.update(getattr(report, "warpglass_counts", {}))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        totals = self._totals + self._unreported
        parts = [f"{counted(totals['findings'], 'finding')} in {counted(totals['launches'], 'launch', 'launches')}"]
        if totals["suppressed"]:
            parts.append(f"{totals['suppressed']:,} suppressed")
        terminalreporter.write_line(f"warpglass: {'; '.join(parts)}")
