"""One profile in words and rows, which the terminal and the page both show."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from warpglass.hardware.spec import BASES, FIGURES
from warpglass.report import terminal
from warpglass.report.occupancy import describe_limiters
from warpglass.report.profile import words
from warpglass.report.profile.advice import advice
from warpglass.report.profile.analysis import Analysis, bottleneck, summed
from warpglass.report.profile.roofline import work_of
from warpglass.timing.result import STALL_REASONS, Profile

_KINDS = {"tensor": "Tensor Core", "memory": "memory-bound", "compute": "SM-bound", "latency": "latency-bound"}
_HOT_LINES = 5
_LEAST_STALL = 0.02


class Share(NamedTuple):
    key: str
    label: str
    fraction: float
    detail: str


class Summary:
    def __init__(self, profile: Profile) -> None:
        self.profile, self.analysis = profile, Analysis(profile)
        self.kernel = words.kernel_name(profile.kernel)
        self.gpu = words.printable(profile.spec.title)
        self.bottleneck = bottleneck(self.analysis)
        self.advice = advice(self.analysis)

    @property
    def launch(self) -> str:
        profile = self.profile
        parts = [f"grid {words.shape(profile.grid)}", f"block {words.shape(profile.block)}"]
        if profile.cluster:
            parts.append(f"cluster {words.shape(profile.cluster)}")
        parts.append(f"{profile.occupancy.demand.registers} registers")
        if profile.shared_bytes:
            parts.append(f"{terminal.size(profile.shared_bytes)} shared")
        return f"{', '.join(parts)}; {profile.cycles:,} cycles at {profile.clock_mhz:,.0f} MHz"

    @property
    def throughput(self) -> list[Share]:
        """The resources in use, the busiest first."""
        rows = [
            Share(key, each.label, each.fraction, words.rate(each)) for key, each in self.profile.throughput.items()
        ]
        return sorted((row for row in rows if row.fraction), key=lambda row: -row.fraction)

    @property
    def stalls(self) -> list[Share]:
        rows = [Share(key, key, self.analysis.stall_share(key), meaning) for key, meaning in STALL_REASONS.items()]
        return sorted((row for row in rows if row.fraction >= _LEAST_STALL), key=lambda row: -row.fraction)

    @property
    def hot_lines(self) -> list[Share]:
        """Keyed by the reason for most of the line's cycles."""
        analysis = self.analysis
        stalls = {place: summed(lines).stall_cycles for place, lines in analysis.by_place().items()}
        shares = {place: sum(cycles.values()) / analysis.warp_cycles for place, cycles in stalls.items()}
        hottest = sorted((place for place in shares if shares[place] >= 0.01), key=lambda place: -shares[place])
        return [Share(next(iter(stalls[p])), str(p), shares[p], analysis.text(p)) for p in hottest[:_HOT_LINES]]

    @property
    def range(self) -> str:
        profile = self.profile
        low, high = map(words.duration, profile.time_range_us)
        where = "on an H100" if profile.spec.basis == "validated" else "on an H100; this GPU's error is not known"
        return f"{low} to {high}, as for nine of ten held-out {_KINDS[profile.kind]} kernels {where}"

    @property
    def arithmetic(self) -> str | None:
        """Its FLOP/s, against the roof that the peak of its units and DRAM's bandwidth make."""
        profile, dram = self.profile, self.profile.memory["dram"]
        if not profile.flops:
            return None
        _, flops, peaks = work_of(profile)
        kind, moved = max(peaks, key=peaks.__getitem__), dram.read_bytes + dram.written_bytes
        achieved, roof, limit = flops / profile.time_us * 1e6, peaks[kind], f"peak of {kind}"
        if moved and (fed := flops / moved * profile.throughput["dram"].peak * 1e9) < roof:
            roof, limit = fed, f"that DRAM can feed at {words.figure(flops / moved)} FLOPs a byte"
        rates = (words.scaled(rate, "FLOP/s") for rate in (achieved, roof))
        return f"{next(rates)}, {words.percent(achieved / roof)} of the {next(rates)} {limit}"

    @property
    def occupancy(self) -> str:
        fit = self.profile.occupancy
        return (
            f"{words.percent(self.profile.achieved_occupancy)} achieved, {words.percent(fit.fraction)} possible: "
            f"{words.counted(fit.blocks_per_sm, 'block')} an SM, limited by {describe_limiters(fit)}; "
            f"{max(self.analysis.blocks / fit.blocks_per_wave, 0.01):,.2f} waves"
        )

    @property
    def sampling(self) -> str:
        sampling = self.profile.sampling
        if sampling.complete:
            return "Every block was simulated."
        traced = "all" if sampling.traced_blocks == sampling.blocks else f"{sampling.traced_blocks:,}"
        return (
            f"Of {words.counted(sampling.blocks, 'block')}, {traced} were traced through the caches "
            f"and {sampling.simulated_blocks:,} simulated cycle by cycle, on "
            f"{words.counted(sampling.simulated_sms, 'SM')}; the rest are extrapolated."
        )

    @property
    def basis(self) -> str:
        basis = self.profile.basis
        said = [f"Predictions rest on {BASES[basis.figures]}."]
        if basis.assumed:
            said.append(f"Assumed: {_listed(basis.assumed)}; `warpglass gpus` gives their values and origins.")
        said.append("Caches start cold" + (", and the instructions are ptxas's SASS." if basis.code == "sass" else "."))
        said += [f"{note[0].upper()}{note[1:].rstrip('.')}." for note in basis.notes if note]
        return words.printable(" ".join(said))


def _listed(keys: Collection[str]) -> str:
    """Keys of figures. A table stands for its own if all are among them, or else if they are many."""
    tables: dict[str, list[str]] = {}
    for key in filter(keys.__contains__, FIGURES):
        tables.setdefault(key.partition(".")[0], []).append(key)
    names = []
    for table, own in tables.items():
        count = sum(key.startswith(f"{table}.") for key in FIGURES)
        names += [f"{table}.*"] if len(own) == count else [f"{len(own)} of {table}.*"] if len(own) > 2 else own
    return ", ".join(names)
