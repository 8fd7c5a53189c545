"""TOML descriptions of GPUs and platforms: finding one by name, and reading and checking what it states."""

from __future__ import annotations

import difflib
import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from warpglass.errors import Error, located, suggestion
from warpglass.files import documents
from warpglass.hardware.figure import Described, Figure, Figures, Provenance
from warpglass.hardware.spec import BASES, FIGURES

FORMAT = 1

COMMON_KEYS = ("format", "name", "title", "note", "base", "basis", "aliases", "sources")

_SYNONYMS = {"memory_gb_per_s": "dram.bandwidth"}

T = TypeVar("T", bound=Described)


@dataclass(frozen=True)
class Schema:
    """The keys of one kind of file, and a command that shows them all."""

    figures: Mapping[str, Figure]
    header_keys: tuple[str, ...]
    bases: Collection[str]
    noun: str
    shown_by: str
    is_checked: bool = True  # not the catalogue's, since loading the validator would slow every start

    @property
    def sections(self) -> set[str]:
        return {key.partition(".")[0] for key in self.figures if "." in key}


GPU = Schema(FIGURES, (*COMMON_KEYS, "capability"), BASES, "GPU", "warpglass gpus h100")


Description = tuple[dict[str, Any], Figures]
"""What one file states: its header, and its figures under dotted keys."""


class Catalogue(Generic[T]):
    """The files of `folder`, in `order`, and users' files like them. `complete` makes what a file describes."""

    def __init__(
        self, schema: Schema, folder: Path, complete: Callable[[Description, Path], T], order: Callable[[T], Any]
    ) -> None:
        self._schema, self._complete, self._order = schema, complete, order
        self._files = {_plain(path.stem): path for path in folder.glob("*.toml")}
        self.description = functools.cache(lambda name: _read(self._files[name], replace(schema, is_checked=False)))
        self._entry = functools.cache(lambda name: complete(self.description(name), self._files[name]))

    def find(self, name_or_path: object) -> T:
        """By name or alias in any letter case, or by the path of a file."""
        if not isinstance(name_or_path, str | os.PathLike):
            raise Error(f"a {self._schema.noun} is a name or a TOML file's path, not {type(name_or_path).__name__}")
        text = os.fspath(name_or_path)
        if found := self._named(text):
            return found
        if not (text.lower().endswith(".toml") or os.path.dirname(text) or os.path.isfile(text)):
            raise Error(f"{self._unknown(text)}, or pass the path of a TOML file")
        description = _read(path := Path(os.path.expanduser(text)), self._schema)
        with located(path):
            return self._complete(description, path)

    def all(self) -> list[T]:
        return sorted(map(self._entry, self._files), key=self._order)

    def base_of(self, header: Mapping[str, Any]) -> T | None:
        if (name := header.get("base")) is None:
            return None
        if found := self._named(name):
            return found
        raise Error(f"'base' names an {self._unknown(name)}")

    def _named(self, name: str) -> T | None:
        if (plain := _plain(name)) in self._files:
            return self._entry(plain)
        return next((each for each in self.all() if plain in map(_plain, each.aliases)), None)

    def _unknown(self, name: str) -> str:
        spellings = [spelling for each in self.all() for spelling in (each.name, *each.aliases)]
        names = ", ".join(each.name for each in self.all())
        return f"unknown {self._schema.noun} {name[:80]!r}{suggestion(name.lower(), spellings)} Choose from {names}"


def _plain(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower())


def _read(path: Path, schema: Schema) -> Description:
    document = documents.read_toml(path, f"a {schema.noun}'s name or TOML file", FORMAT)
    with located(path):
        return _describe(document, path, schema)


def _describe(document: Mapping[str, Any], path: Path, schema: Schema) -> Description:
    header = {key: value for key, value in document.items() if key in schema.header_keys}
    if "capability" in header:
        header["capability"] = str(header["capability"])  # People leave out the quotes.
    if schema.is_checked:
        from warpglass.hardware.validation import check_header

        check_header(header, schema.bases)
    if "capability" in header:
        header["capability"] = int(header["capability"].replace(".", ""))
    body = {key: value for key, value in document.items() if key not in header}
    figures = read_figures(body, header.pop("sources", {}), path.name, schema)
    name = header.get("name", path.stem)
    return {"name": name, "title": name, **header, "aliases": tuple(header.get("aliases", ()))}, figures


def read_figures(
    table: Mapping[str, Any], sources: Mapping[str, str], default_source: str, schema: Schema = GPU
) -> Figures:
    """Of a table of figures, one that names no source is credited to `default_source`."""
    figures: Figures = {}
    for spelling, entry in _flatten(table, schema.sections):
        key = _SYNONYMS.get(spelling, spelling)
        if key not in schema.figures:
            raise Error(f"unknown key {key!r}; {_nearest_key(key, schema)}")
        given = entry if isinstance(entry, dict) else {"value": entry}
        if schema.is_checked:
            from warpglass.hardware.validation import check_figure

            check_figure(key, given, schema.figures[key])
        value, source = given["value"], given.get("source", default_source)
        origin = Provenance(sources.get(source, source), given.get("mark"), given.get("note"))
        figures[key] = (value if schema.figures[key].length is None else tuple(value), origin)
    return figures


def _flatten(table: Mapping[str, Any], sections: set[str]) -> Iterable[tuple[str, Any]]:
    for key, entry in table.items():
        if key not in sections:
            yield key, entry
        elif isinstance(entry, dict):
            yield from ((f"{key}.{inner}", value) for inner, value in entry.items())
        else:
            raise Error(f"{key!r} must be a table: write [{key}] and its keys below it")


def _nearest_key(key: str, schema: Schema) -> str:
    known = [*schema.figures, *schema.header_keys]
    leaf = key.rpartition(".")[2]
    misplaced = [name for name in known if name.rpartition(".")[2] == leaf]
    if nearest := difflib.get_close_matches(key, misplaced, 1, 0) or difflib.get_close_matches(
        key, [*known, *sorted(schema.sections)], n=1
    ):
        return f"did you mean {nearest[0]!r}?"
    return f"`{schema.shown_by}` shows every key"
