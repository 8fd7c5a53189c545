"""Gives a pytest process its GPU, and says so in the report."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Generator

import pytest

from warpglass.frameworks.hooks import after_import
from warpglass.hardware.catalogue import find_gpu
from warpglass.programs import member, session
from warpglass.runtime.host import host
from warpglass.runtime.options import Options, Settings, checked_threads, host_cores

_DEFAULT_GPU = "h100"


def activate(config: pytest.Config, options: argparse.Namespace) -> None:
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    share = max(host_cores() // workers, 1)
    is_checked = bool(options.warpglass_check)
    settings = Settings(
        find_gpu(_DEFAULT_GPU if options.warpglass is None else options.warpglass),
        options.warpglass_numerics or "exact",
        checked_threads(share if options.warpglass_threads is None else options.warpglass_threads),
        is_forced=is_checked and options.warpglass is not None,
        # Tests ask what a kernel computes, and compiling every configuration would take most of their time.
        autotune=options.warpglass_autotune or ("untimed" if is_checked else "first"),
        overrun_bytes=options.warpglass_allow_overrun or 0,
        options=Options(runs_trials=is_checked, overrun_option="--warpglass-allow-overrun"),
        gpus=options.warpglass_gpus,
    )
    if is_checked:
        from warpglass.programs.pytest_plugin.checking import Checking

        config.pluginmanager.register(Checking(options, settings), "warpglass-checking")
    elif os.path.isdir(os.environ.get(session.VARIABLE, "")) and session.settings().observers:
        settings = session.settings()
        host.notice(f"the command around pytest gives it the {settings.spec.title}, so --warpglass options are ignored")
    else:
        member.enter(settings)
    if workers > 1 and "OMP_NUM_THREADS" not in os.environ:
        after_import("torch", lambda: sys.modules["torch"].set_num_threads(share))
    config.pluginmanager.register(_Notes(settings), "warpglass-notes")


class _Notes:
    """pytest hides what a passing test prints. A note travels on the report, which xdist hands to the main process."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._sent = settings, 0
        self._notes: dict[str, None] = {}

    def pytest_report_header(self) -> str:
        title, numerics = self._settings.spec.title, self._settings.numerics
        pick = "fastest configuration" if self._settings.autotune == "fastest" else "first configuration that fits"
        return f"warpglass: {title} in software, {numerics} numerics, autotuning to the {pick}"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if fresh := host.notices[self._sent :]:
            vars(report)["warpglass_notes"] = fresh
            self._sent += len(fresh)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._notes |= dict.fromkeys(getattr(report, "warpglass_notes", ()))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for note in self._notes:
            terminalreporter.write_line(f"warpglass: note: {note}")
