"""The look that all terminal output shares."""

from __future__ import annotations

import sys
from functools import partial

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table

_PIPED_WIDTH = 240
_console = partial(Console, markup=False, emoji=False, highlight=False)  # nothing in a text is read as markup


def show(renderable: RenderableType, widest: int | None = None, apart: bool = False) -> None:
    """Print to standard output, after an empty line if `apart`."""
    console = _console(width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    console.width = min(console.width, widest or console.width)
    print("\n" * apart + _captured(console, renderable))


def plain(renderable: RenderableType, width: int) -> str:
    """Without colour, and in characters that standard output can take."""
    return _captured(_console(width=width, color_system=None, force_jupyter=False), renderable)


def _captured(console: Console, renderable: RenderableType) -> str:
    with console.capture() as captured:
        console.print(renderable)
    text = "\n".join(line.rstrip() for line in captured.get().splitlines())
    return text.encode(console.encoding, "replace").decode(console.encoding)


def table(*headers: str, numeric: range = range(0)) -> Table:
    """An empty table whose `numeric` columns are aligned right. A narrow terminal wraps cells and cuts none."""
    result = Table(box=box.SIMPLE_HEAD, show_header=any(headers), show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, header in enumerate(headers):
        result.add_column(header, justify="right" if index in numeric else "left", overflow="fold")
    return result


def size(count: int) -> str:
    """A number of bytes in the largest binary unit that suits it."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 1 << shift:
            return f"{round(count / (1 << shift), 1):,g} {unit}"
    return f"{count} B"
