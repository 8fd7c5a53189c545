"""What would make a whole program faster, and at which line."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from warpglass.report.profile import words
from warpglass.report.program.activity import Activity
from warpglass.runtime.work import Site

_LEAST_SHARE = 0.05
_LEAST_CALLS = 50  # fewer are no loop that a graph could replay
_LEAST_WAITS = 3
_MOST_ADVICE = 8

_REMEDIES = {
    "sync": "Keep the value on the GPU and read it after the loop, or every few steps. Copy from pinned memory, "
    "and asynchronously.",
    "host-bound": "Capture the step in a CUDA graph and replay it, or give each call more work.",
    "unaligned": "Pad each dimension to a multiple of 16 bytes, so that the fast Tensor Core kernels can load it.",
    "pageable": "Pin the host's buffer. The copy then runs at the link's rate, and can overlap other work.",
}


class Advice(NamedTuple):
    kind: str
    site: Site | None
    saving_us: float
    finding: str

    @property
    def remedy(self) -> str:
        return _REMEDIES[self.kind]

    @property
    def message(self) -> str:
        return f"{place(self.site)}: {self.finding}" if self.site else self.finding[0].upper() + self.finding[1:]


def place(site: Site | None) -> str:
    return f"{words.file_name(site.file)}:{site.line}" if site else "an unknown line"


def advice(activity: Activity) -> list[Advice]:
    """The costliest first."""
    least_us = _LEAST_SHARE * activity.end_to_end_us
    found = [each for each in (*_idling(activity), *_flaws(activity)) if each.saving_us >= least_us]
    return sorted(found, key=lambda each: -each.saving_us)[:_MOST_ADVICE]


def _idling(activity: Activity) -> Iterator[Advice]:
    idle = activity.idle
    for (kind, site), time_us in idle.items():
        if kind == "sync" and (count := activity.waits[site]) >= _LEAST_WAITS:
            finding = f"the host waits for the GPU {count:,} times, which then idles for {words.duration(time_us)}."
            yield Advice("sync", site, time_us, finding)
    late = {site: time_us for (kind, site), time_us in idle.items() if kind == "host"}
    calls = activity.by(
        lambda label: [label.origin.site] if label.origin.phase != "parameters" and not label.is_replayed else []
    )
    late = {site: time_us for site, time_us in late.items() if site in calls and calls[site].count > 1}
    if late and (count := sum(each.count for each in calls.values())) >= _LEAST_CALLS:
        mean_us = sum(each.time_us for each in calls.values()) / count
        finding = (
            f"the GPU idles for {words.duration(sum(late.values()))}, most of all before this line's work, as the host "
            f"cannot keep up: {count:,} calls give it only {words.duration(mean_us)} of work each."
        )
        yield Advice("host-bound", next(iter(late)), sum(late.values()), finding)


def _flaws(activity: Activity) -> Iterator[Advice]:
    flaws = {label: label.flaw for label in activity.tallies if label.flaw and label.origin.phase != "parameters"}
    details = {(kind, label.origin.site): detail for label, (kind, detail) in reversed(flaws.items())}
    tallies = activity.by(lambda label: [(flaws[label][0], label.origin.site)] if label in flaws else [])
    for (kind, site), each in tallies.items():
        copies = f"{words.counted(each.count, 'copy', 'copies')} of {words.scaled(each.size, 'B')} in all"
        subject = f"pageable memory slows {copies}" if kind == "pageable" else details[kind, site]
        finding = f"{subject}, which costs {words.duration(each.saving_us)} of {words.duration(each.time_us)}."
        yield Advice(kind, site, each.saving_us / activity.gpus, finding)
