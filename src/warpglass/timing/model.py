"""A launch, from its trace to its profile.

A survey runs the grid's blocks for their addresses and their amounts of work. From it come the L2's behaviour and a
sample of the SMs, whose blocks then run again in detail and go through those SMs cycle by cycle.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from warpglass.engine.launch import Launch
from warpglass.engine.threads import Pool
from warpglass.errors import LaunchError, LoadError
from warpglass.hardware.occupancy import Demand, Occupancy
from warpglass.hardware.spec import GpuSpec
from warpglass.hardware.targets import Target
from warpglass.ptx.tensor_memory import allocated_columns
from warpglass.timing import remedies, summary
from warpglass.timing.chip import figures, group, l2
from warpglass.timing.chip.dispatch import Dispatch
from warpglass.timing.code.fallback import listing_from_ptx
from warpglass.timing.code.matching import Matching
from warpglass.timing.code.walk import Walker
from warpglass.timing.outcome import Outcome, Timing
from warpglass.timing.result import Profile, Progress
from warpglass.timing.sampling import Queue, Sampler
from warpglass.timing.trace.sites import Sites
from warpglass.timing.trace.survey import survey as run_survey
from warpglass.timing.trace.tracer import Prepare, Tracing
from warpglass.toolchain.sass import Listing, disassemble

_SAME_CLOCK, _SAME_WORK = 0.985, 0.25


def profile(
    prepare: Prepare, spec: GpuSpec, carveout: int | None, sample: bool, progress: Progress, warm: bool = False
) -> Profile:
    return summary.summarise(Model(prepare, spec, carveout, sample, progress, warm).run())


class _Placement(NamedTuple):
    listing: Listing
    problem: str | None  # why the listing is a guess
    occupancy: Occupancy
    dispatch: Dispatch


@dataclass
class Model:
    prepare: Prepare
    spec: GpuSpec
    carveout: int | None
    sample: bool
    progress: Progress
    warm: bool = False  # whether to time it a second time, on what the first leaves in the L2

    def run(self) -> Outcome:
        tracing = Tracing(self.prepare)
        launch, sites = tracing.launch, tracing.sites
        with Pool(launch.device.threads) as pool:
            placing = pool.submit(self._place, launch, sites)
            if launch.program.polls_memory:
                tracing.abreast = placing.result().dispatch.wave
            is_partial = self.sample and not launch.program.polls_memory
            survey = run_survey(tracing, self.spec.l2_bytes or 1, is_partial, partial(self.progress, "tracing blocks"))
            listing, problem, occupancy, dispatch = placing.result()
            matching = Matching(listing, sites, is_literal=problem is not None)
            survey = survey.without(matching.removed_loads())
            sampler = Sampler(survey, dispatch, launch.geometry.cluster_grid[0])
            passes = l2.passes(self.spec, survey, sites.table, dispatch, sampler.assignment)
            cold, instructions = pool.submit(next, passes), figures.instruction_table(matching, self.spec)
            batches, walker, timings = [sampler.sample()] if self.sample else sampler.everything(), Walker(matching), []
            for done, queues in enumerate(batches):
                report = partial(self._report, done, len(batches))
                report(0)
                sample = self._trace(tracing, sampler, walker, queues)
                chip = group.Chip(
                    occupancy, dispatch, instructions, sites.table, cold.result(), listing.resources.stack_bytes
                )
                timings.append(time_sample(chip, sample, report))
            report(1)
            outcome = Outcome(launch, chip, matching, survey, timings, problem)
            remedied = {kind: pool.submit(time_sample, *variant) for kind, variant in remedies.variants(outcome)}
            warm = time_sample(replace(chip, l2=next(passes)), outcome.slowest.sample) if self.warm else None
            return replace(outcome, warm=warm, remedied={kind: each.result() for kind, each in remedied.items()})

    def _place(self, launch: Launch, sites: Sites) -> _Placement:
        program, geometry, problem = launch.program, launch.geometry, None
        try:
            listing = disassemble(program.image.module.text, program.entry.name, Target.best_for(self.spec))
        except LoadError as error:
            listing, problem = listing_from_ptx(program, sites), str(error)
        used, preference = listing.resources, None if self.carveout == -1 else self.carveout
        registers = min(used.registers, launch.plan.registers) if problem else used.registers
        sharing = launch.plan.blocks if geometry.has_clusters else None, allocated_columns(program.entry)
        demand = Demand(geometry.threads, registers, geometry.shared_bytes, used.barriers, preference, *sharing)
        occupancy = Occupancy(self.spec, demand, math.prod(geometry.grid))
        if not occupancy.blocks_per_sm:
            raise LaunchError(f"cannot launch {program.entry.name} on {self.spec.name}: {occupancy.reason}")
        dispatch = Dispatch.of(self.spec, launch.clusters, launch.plan.blocks, occupancy.blocks_per_sm)
        return _Placement(listing, problem, occupancy, dispatch)

    def _trace(self, tracing: Tracing, sampler: Sampler, walker: Walker, queues: list[Queue]) -> group.Sample:
        clusters = np.sort(np.concatenate([queue.clusters for queue in queues]))
        polls, surveyed = tracing.launch.program.polls_memory, sampler.survey.efforts["instructions"]
        trips = sampler.kept_trips(tracing.sites, len(clusters)) if self.sample else None
        detail = tracing.detail(clusters, trips, needs_others=polls)
        is_comparable = not polls and len(surveyed) == tracing.launch.clusters
        if is_comparable and not np.allclose(detail.efforts["instructions"], surveyed[clusters], _SAME_WORK):
            detail = tracing.detail(clusters, trips, needs_others=True)
        return group.Sample(queues, clusters, detail, walker.streams(detail))

    def _report(self, done: int, count: int, share: float) -> None:
        self.progress("simulating SMs", (done + share) / count)


def time_sample(chip: group.Chip, sample: group.Sample, report: Callable[[float], None] = lambda _: None) -> Timing:
    """A first run gives the clock that Tensor Cores leave, and the time of a hop between clusters that poll."""
    spec, table = chip.occupancy.spec, chip.instructions
    assert spec.clock_mhz
    multiplies = table["is_product"].any() or table["rate"].any()
    clock = figures.clock_under_load(spec, 0, 0) if multiplies else spec.clock_mhz
    first = Timing(sample, clock, group.simulate(chip, sample, clock, 0, report))
    machine, relay = first.machine, first.machine.totals[0]["relay"]
    if multiplies:
        busy = machine.usage["issued"] @ (table["busy"] * table["is_product"]) + machine.usage["tensor_cycles"].sum()
        available = len(machine.schedulers) * first.stretch * machine.groups["end"].max()
        share = busy / available * chip.dispatch.sms / spec.sms
        clock = figures.clock_under_load(spec, share, first.time_us)
    if not relay and clock > _SAME_CLOCK * first.clock_mhz:
        return replace(first, clock_mhz=clock)
    hop_cycles = relay and relay + spec.probed.flag_latency
    return Timing(sample, clock, group.simulate(chip, sample, clock, hop_cycles, report))
