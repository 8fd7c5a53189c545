"""The order in which a fused handler runs its steps.

A GPU's compiler interleaves many chains of arithmetic, since a warp has hundreds of registers. A host's registers hold
four to sixteen of those. Each chain is therefore finished before the next is begun, with its registers renamed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

from warpglass.engine.fusion.steps import Step, ends_stretch, is_access
from warpglass.engine.native.translation import FLAT_SPACES

ENTRY = -1  # stands for the writer of a register that the stretch begins with


class Schedule:
    def __init__(self, steps: Sequence[Step], may_fault: Container[int]) -> None:
        self.writers: list[dict[int, int]] = []  # for each step, by the place of each register that it needs
        self.last_writers = defaultdict[int, int](lambda: ENTRY)
        self.order: dict[int, None] = {}
        self._earlier: list[list[int]] = []  # for each step, those that must run before it
        # By the place of a register in the warp, or by the kind of memory: the last store, and the loads since.
        stores, loads = dict[object, int](), defaultdict[object, list[int]](list)
        for index, step in enumerate(steps):
            is_branch = ends_stretch(step.variant.form)
            writers = {place: self.last_writers[place] for place in (*step.reads, *step.kept * is_branch)}
            read: list[object] = [place for place, writer in writers.items() if writer == ENTRY]
            written: list[object] = [*step.kept, *["carry"] * step.uses_carry]
            if is_access(step.variant.form):
                (written if step.stores else read).append("flat" if step.space in FLAT_SPACES else step.space)
            earlier = [writer for writer in writers.values() if writer != ENTRY]
            earlier += [stores[target] for target in (*read, *written) if target in stores]
            for target in written:
                earlier += loads.pop(target, [])
                stores[target] = index
            for target in read:
                loads[target].append(index)
            self.writers.append(writers)
            self._earlier.append(earlier)
            self.last_writers.update((place, index) for _, place in step.results)
            if is_branch or index in may_fault:
                self._finish(index)
                self.order[index] = None
        self._finish(len(steps))

    def _finish(self, stop: int) -> None:
        """Place every step before `stop`, starting from those that none of the others needs."""
        pending = range(len(self.order), stop)
        needed = {earlier for index in pending for earlier in self._earlier[index]}
        for index in pending:
            if index not in needed:
                self._place(index)

    def _place(self, index: int) -> None:
        if index not in self.order:
            for earlier in self._earlier[index]:
                self._place(earlier)
            self.order[index] = None
