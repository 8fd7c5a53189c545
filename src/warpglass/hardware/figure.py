"""How a dataclass field becomes a key of a GPU's or a platform's TOML file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any

MARKS = ("derived", "unconfirmed", "announced", "assumed")
EVERY_CAPABILITY = range(1000)


@dataclass(frozen=True)
class Figure:
    """What one key means and which values it takes. `length` is a list's size, or 0 for a list of any size.

    A `timing` figure is assumed from the H100 where a GPU does not state it. Only GPUs of `capabilities` have the key.
    """

    label: str
    low: float
    high: float
    unit: str = ""
    kind: type = int
    length: int | None = None
    required: bool = True
    timing: bool = False
    capabilities: range = EVERY_CAPABILITY


@dataclass(frozen=True)
class Provenance:
    """Where a figure comes from. `borrowed_from` names the GPU that it was stated for, when that is another one."""

    source: str
    mark: str | None = None
    note: str | None = None
    borrowed_from: str | None = None


Figures = dict[str, tuple[Any, Provenance]]


class Described:
    """A GPU or a platform."""

    name: str
    aliases: tuple[str, ...]
    provenance: Mapping[str, Provenance]

    def figure(self, key: str) -> Any:
        """The value under a dotted key, such as `sm.max_warps`."""
        table, _, name = key.rpartition(".")
        holder = getattr(self, table) if table else self
        return None if holder is None else getattr(holder, name)

    @property
    def figures(self) -> Figures:
        return {key: (self.figure(key), origin) for key, origin in self.provenance.items()}


def required(label: str, low: float, high: float, unit: str = "", kind: type = int, length: int | None = None) -> Any:
    return field(metadata={"figure": Figure(label, low, high, unit, kind, length)})


def optional(label: str, high: float, unit: str = "", kind: type = float) -> Any:
    return field(default=None, metadata={"figure": Figure(label, 1, high, unit, kind, required=False)})


def timing(label: str, low: float, high: float, unit: str = "", kind: type = float, length: int | None = None) -> Any:
    return field(metadata={"figure": Figure(label, low, high, unit, kind, length, timing=True)})


def section(cls: type, label: str = "", capabilities: range = EVERY_CAPABILITY) -> Any:
    """A table of keys, whose labels start with `label`. It is None on a GPU outside `capabilities`."""
    return field(metadata={"section": cls, "label": label, "capabilities": capabilities})


def figures_of(cls: type) -> dict[str, Figure]:
    """Every figure of a dataclass and of its sections, under dotted keys."""
    found: dict[str, Figure] = {}
    for item in fields(cls):
        about = item.metadata
        if "figure" in about:
            found[item.name] = about["figure"]
        elif "section" in about:
            for key, figure in figures_of(about["section"]).items():
                label = f"{about['label']} {figure.label}".lstrip()
                found[f"{item.name}.{key}"] = replace(figure, label=label, capabilities=about["capabilities"])
    return found


def assemble(cls: type, header: Mapping[str, Any], figures: Figures) -> Any:
    """Build a spec and its sections."""
    values = {key: value for key, (value, _) in figures.items()}
    return _assemble(cls, {**header, **values, "provenance": {key: origin for key, (_, origin) in figures.items()}})


def _assemble(cls: type, values: Mapping[str, Any], prefix: str = "") -> Any:
    arguments = {}
    for item in fields(cls):
        key = prefix + item.name
        if "section" in item.metadata:
            present = values["capability"] in item.metadata["capabilities"]
            arguments[item.name] = _assemble(item.metadata["section"], values, f"{key}.") if present else None
        elif key in values or item.default is MISSING:
            arguments[item.name] = values[key]
    return cls(**arguments)
