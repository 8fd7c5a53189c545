"""Follows undefined values through copies and library operators, as far as their use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from warpglass.check.allocations import Buffer, Buffers, Origin
from warpglass.check.findings import Finding, Side, finding_at
from warpglass.check.footprints import View
from warpglass.check.native.state import Definedness

Views: TypeAlias = Sequence[View]

_UNWRITTEN, _COMPUTED = Definedness.UNWRITTEN, Definedness.COMPUTED
# What an operator's undefined bytes are tried with, by Definedness: a plain number in any type, NaN or -1, and 0.
_TRIALS = np.array([[0, 0x41, 0x42], [0, 0xFF, 0xFF], [0, 0, 0]], np.uint8)
WORD, _SCALAR_BYTES, _LONGEST_PADDING = 4, 8, 16
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")  # no trial would hit the value that changes their result
_DECISIONS = ("equal", "nonzero", "_unique2", "unique_dim", "bincount")  # the host has their result before they run


def undefined_finding(origin: Origin, effect: str, sides: Sequence[Side | None]) -> Finding:
    """It is placed where the value was first computed with, which is the cause of all that follows."""
    what = "what is computed from it" if origin.use else "its value"
    message = f"Nothing has written offset {origin.offset} of {origin.name}, and {what} {effect}."
    mend = "Clear or fill the memory first, as cudaMemset and torch.zeros do, or leave those elements out."
    return finding_at("uninitialized", message, mend, [origin.use, *sides], origin.memory, origin.offset)


def _address(view: View, index: int) -> int:
    """Of the view's byte with that index, counted row by row."""
    return view.address + int(np.dot(np.unravel_index(index, (*view.shape, view.size)), (*view.strides, 1)))


def _origin(buffer: Buffer, view: View, states: np.ndarray, state: int) -> Origin:
    return buffer.origin(_address(view, int(np.argmax(states == state))), state)


def define(buffers: Buffers, views: Views) -> None:
    for view in views:
        if buffer := buffers.holding(view):
            buffer.write(view)


class Download(NamedTuple):
    """Undefined bytes that a copy takes to the host. Unless `is_used`, they may be padding.

    `word` is then the host's address of one that does not look like a struct's, if there is one.
    """

    finding: Finding
    is_used: bool
    word: int | None


def _download(buffer: Buffer, target: View, source: View, states: np.ndarray, side: Side | None) -> Download:
    state, side = int(states.max()), side and replace(side, action="copies it to the host")
    finding = undefined_finding(_origin(buffer, source, states, state), "reaches the host", [side])
    edges = np.flatnonzero(np.diff(states.ravel() != 0, prepend=False, append=False))
    start, size = _address(target, edges[0]), edges[1] - edges[0]
    is_element = size >= _LONGEST_PADDING or (len(edges) == 2 and states.size > 4 * _LONGEST_PADDING)
    word = start + -start % WORD if is_element and size >= WORD + -start % WORD else None
    return Download(finding, state == _COMPUTED or (states.size <= _SCALAR_BYTES and bool(states.all())), word)


def copy(buffers: Buffers, target: View, source: View, side: Side | None) -> Download | None:
    """The two views have their bytes in the same order."""
    to, start = buffers.holding(target), buffers.holding(source)
    states = start.read(source) if start else None
    if not (to and to.has_shadow):
        return _download(start, target, source, states, side) if start and states is not None else None
    if start and states is not None:
        origins = {each: _origin(start, source, states, each) for each in (_UNWRITTEN, _COMPUTED) if each in states}
        to.write(target, states.reshape(*target.shape, target.size))
        to.origins |= {int(state): origin for state, origin in origins.items()}
    else:
        to.write(target)
    return None


def run_operator(
    buffers: Buffers, name: str, reads: Views, writes: Views, run: Callable[[], object], side: Side | None
) -> Iterator[Finding]:
    """An operator with undefined inputs is first tried with other values in them. What changes depends on them.

    So no operator needs a rule of its own, and padding spoils only the results that it reaches.
    """
    held = [(view, buffer) for view in reads if (buffer := buffers.holding(view))]
    inputs = [(view, buffer, states) for view, buffer in held if (states := buffer.read(view)) is not None]
    if not inputs:
        run()
        define(buffers, writes)
        return
    view, buffer, states = max(inputs, key=lambda each: each[2].max())
    origin = _origin(buffer, view, states, states.max())
    saved = [(view, view.memory.copy()) for view in {*writes, *(view for view, _, _ in inputs)}]
    outcomes = []
    for values in () if name in _DECISIONS else _TRIALS:
        for view, _, states in inputs:
            np.copyto(view.memory, values[states], where=states != 0)
        with suppress(Exception):
            run()
            outcomes.append([view.memory.copy() for view in writes])
        for view, content in saved:
            view.memory[...] = content
    if len(outcomes) < len(_TRIALS):
        use = side and replace(side, action="uses it")
        yield undefined_finding(origin, "decides an index, a size or an answer", [use])
        define(buffers, writes)
        run()
        return
    run()
    for view, first, second, third in zip(writes, *outcomes, strict=True):
        is_copied = (first == _TRIALS[0, _UNWRITTEN]) & (second == _TRIALS[1, _UNWRITTEN])
        differs = (first != second) | (first != third)
        for _, _, states in inputs if name in _COMPARISONS else ():
            if states.size % differs.size == 0:
                differs |= states.reshape(*differs.shape, -1).any(axis=-1)
        states = differs * np.uint8(_COMPUTED) - is_copied
        computed = origin._replace(use=origin.use or (side and replace(side, action="computes with it")))
        if (target := buffers.holding(view)) and target.has_shadow:
            target.write(view, states)
            if _COMPUTED in states:
                target.origins[_COMPUTED] = computed
            if is_copied.any() and not origin.use:
                target.origins[_UNWRITTEN] = origin
        elif states.any() and (_COMPUTED in states or states.size <= _SCALAR_BYTES):
            yield undefined_finding(computed if _COMPUTED in states else origin, "reaches the host", [side])
