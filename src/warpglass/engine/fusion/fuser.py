"""Decides what to fuse, and patches it into running code."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Sequence
from ctypes import sizeof, string_at
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import numpy as np

from warpglass.codegen import jit
from warpglass.codegen.value import Value
from warpglass.engine.fusion.handler import LEVELS, OP_ALIGN, FusedHandler, Probe
from warpglass.engine.fusion.plan import Planner, Sample, Stretch
from warpglass.engine.fusion.steps import Step, can_fuse, ends_stretch, fill_in
from warpglass.engine.native.divergence import handler
from warpglass.engine.native.fields import Kind
from warpglass.engine.native.state import Cluster, Note, Warp
from warpglass.engine.program.allocation import Lives
from warpglass.engine.program.assembly import Assembly
from warpglass.engine.program.blocks import Body
from warpglass.engine.program.calls import STACK_POINTER
from warpglass.engine.program.ops import Op
from warpglass.errors import Error
from warpglass.isa.machine import ALL_LANES
from warpglass.ptx.syntax import Register

# The executions in one launch after which a stretch is fused. It takes more to repay a compilation, but that is cached.
_THRESHOLDS = {"auto": 30_000, "always": 0, "never": None}
_MIN_OPS, _MAX_OPS = 2, 384
_SAMPLE_GAPS = (1, 2, 5, 17, 67)  # executions between samples, which should fall on various warps and trips
_RARE = 8  # a branch that goes elsewhere once in so many times does not end a stretch
_NEVER = 1 << 56


def threshold() -> int | None:
    setting = os.environ.get("WARPGLASS_FUSION") or "auto"
    if setting not in _THRESHOLDS:
        raise Error(f"WARPGLASS_FUSION is {setting!r}; set it to one of {', '.join(_THRESHOLDS)}")
    return _THRESHOLDS[setting]


def _build(stretch: Stretch, level: int, *arguments: Value) -> None:
    FusedHandler(stretch, level, *arguments).build()


@dataclass
class _Watch:
    body: int
    ops: Sequence[Op]
    level: int = 0
    samples: list[Sample] = field(default_factory=list)  # every level's, so that each is more general than the last


class Fuser:
    """A stretch is a run of ops in one basic block that never wait, with the jump that follows them.

    Each has a probe until it is hot. The probe then stops a few warps as samples, and a handler is planned from them.
    """

    def __init__(
        self, assembly: Assembly, bodies: Sequence[Body], registers: dict[Register, int], code: np.ndarray,
        counter: int, executions: int,
    ) -> None:  # fmt: skip
        self._assembly, self._registers, self._counter, self._executions = assembly, registers, counter, executions
        self._gaps = _SAMPLE_GAPS if executions else ()
        self._handlers = code.view(np.uint64)
        self.probes = np.zeros(len(self._handlers) * sizeof(Probe), np.uint8)
        self._places = {op: place for place, op in assembly.ops.items()}
        self._lives = cache(lambda index: Lives(bodies[index]))
        self._watches: dict[int, _Watch] = {}  # by place
        self._lock = threading.Lock()
        following = dict(itertools.pairwise(assembly.ops.values()))
        for index, body in enumerate(bodies):
            for block in body.blocks:
                for is_fusible, run in itertools.groupby(block.ops, lambda op: can_fuse(op.form)):
                    ops = list(run)
                    if is_fusible:
                        last = following.get(ops[-1])
                        self._watch(index, [*ops, last] if last and ends_stretch(last.form) else ops, executions)

    def _probe(self, place: int) -> Probe:
        return Probe.from_buffer(self.probes.data, place // OP_ALIGN * sizeof(Probe))

    def _watch(self, body: int, ops: Sequence[Op], executions: int) -> None:
        ops = ops[1:] if ops and ends_stretch(ops[0].form) else ops
        if len(ops) >= _MIN_OPS and (place := self._places[ops[0]]) not in self._watches:
            probe = self._probe(place)
            probe.plain, probe.limit = int(self._handlers[place // OP_ALIGN]), executions
            self._watches[place] = _Watch(body, ops)
            self._handlers[place // OP_ALIGN] = self._counter

    def _count_anew(self, place: int, limit: int) -> None:
        probe = self._probe(place)
        probe.total, probe.count, probe.limit = 0, 0, limit

    def _lead_to(self, place: int, level: int, address: int) -> None:
        """One aligned write, so other threads may be running the code."""
        if level:
            self._probe(place).fallbacks[level - 1] = address
        else:
            self._handlers[place // OP_ALIGN] = address

    def sample(self, note: Note) -> None:
        """The noted warp is about to run a hot stretch."""
        place, warp = note.op - self._handlers.ctypes.data, Warp.from_address(note.warp)
        probe, watch, plan = self._probe(place), self._watches[place], Cluster.from_address(warp.cluster).plan
        with self._lock:
            if not probe.total or probe.limit == _NEVER:  # another thread has answered
                return
            if not watch.samples:
                watch.ops = self._extended(watch, probe.total)
            self._count_anew(place, _NEVER)
            contents = string_at(note.warp, plan.warp_stride), string_at(warp.block, plan.warps_at)
            watch.samples.append(Sample(*contents, note.lanes, note.op))
            if taken := len(watch.samples) % (len(self._gaps) + 1):
                probe.limit = self._gaps[taken - 1]
                return
        level, stretch = watch.level, self._plan(watch)
        if stretch is None:
            self._lead_to(place, level, probe.plain)
            return
        (address,) = jit.link([handler(f"{stretch.key} {level}", partial(_build, stretch, level))])
        watch.level += 1
        probe.fallbacks[level] = probe.plain if watch.level == LEVELS else self._counter
        self._lead_to(place, level, address)
        if watch.level < LEVELS:
            self._count_anew(place, self._executions // 4)

    def _extended(self, watch: _Watch, executions: int) -> Sequence[Op]:
        """A stretch goes on past a branch into the code below it, if that has run about as often as itself."""
        ops = list(watch.ops)
        while ops[-1].mnemonic == "bra":
            step = self._step(ops[-1])
            place = self._places[ops[-1]] + step.op_bytes
            if place not in self._watches or not step.target(Kind.FORWARD, step.op_bytes):
                break
            if self._executions and abs(self._probe(place).total - executions) * _RARE > executions:
                break
            ops += self._watches[place].ops
        return ops

    def _plan(self, watch: _Watch) -> Stretch | None:
        """As much as can be fused. What follows it is as hot, and is watched next."""
        whole = [sample for sample in watch.samples if sample.lanes == ALL_LANES]
        samples = whole if watch.level == 0 and 2 * len(whole) > len(watch.samples) else watch.samples
        planner = Planner(map(self._step, watch.ops[:_MAX_OPS]), samples, watch.level < LEVELS - 1)
        length = len(planner.steps)
        with self._lock:
            self._watch(watch.body, watch.ops[max(length, 1) :], 0)
            for place in map(self._places.__getitem__, watch.ops[1:length]):
                if place in self._watches and self._probe(place).limit < _NEVER:  # it is hot no longer
                    del self._watches[place].samples[self._watches[place].level * (len(self._gaps) + 1) :]
                    self._count_anew(place, self._executions)
        return planner.plan(self._kept(watch.body, watch.ops[:length])) if length >= _MIN_OPS else None

    @cached_property
    def _constants(self) -> dict[int, int]:
        return {place: value for (kind, value), place in self._assembly.uniforms.items() if kind == "constant"}

    def _step(self, op: Op) -> Step:
        place = self._places[op]
        variant = self._assembly.variant_at[place]
        words = self._assembly.words[place // 4 + 2 : (place + variant.op_bytes) // 4]
        return fill_in(variant, iter(words), self._constants)

    def _kept(self, body: int, ops: Sequence[Op]) -> list[tuple[int, ...]]:
        """For each op, the places of the registers to write back: its own results, or at a branch, those before it."""
        lives, last_writers, kept = self._lives(body), dict[Register, int](), [set[Register]() for _ in ops]
        last = ops[0]
        for index, op in enumerate(ops):
            last = last if ends_stretch(op.form) else op
            last_writers |= dict.fromkeys(op.writes(), index)
            if ends_stretch(op.form) or op is ops[-1]:
                for register, writer in last_writers.items():
                    if register is STACK_POINTER or lives.outlasts(register, last):
                        kept[writer if op is ops[-1] else index].add(register)
        return [tuple(sorted(self._registers[register] for register in own)) for own in kept]
