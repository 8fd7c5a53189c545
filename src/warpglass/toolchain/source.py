"""A .cu file with everything that the user asked of its compilation, checked."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from warpglass.errors import LoadError
from warpglass.hardware.targets import Target
from warpglass.ptx import text
from warpglass.toolchain.dependencies import named_paths

PathLike = str | os.PathLike[str]

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*(?:include|define[ \t]+\w+[ \t])[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
_ARCHITECTURE_OPTIONS = ("-arch", "--gpu-architecture", "-gencode", "--generate-code")
_VALUE_OPTIONS = (
    *(*_ARCHITECTURE_OPTIONS, "-std", "--std", "-include", "--pre-include", "-Xcompiler"),
    *("-maxrregcount", "--maxrregcount", "-fmad", "--fmad", "-Xptxas", "--ptxas-options"),
)


@dataclass(frozen=True)
class Source:
    """`folders` is the include path, the file's own folder first. Each option holds its value."""

    path: Path
    text: str
    target: Target
    folders: tuple[Path, ...]
    options: tuple[str, ...]
    expressions: tuple[str, ...]


def read_source(
    path: PathLike,
    target: Target,
    include_dirs: PathLike | Iterable[PathLike],
    options: str | Iterable[str],
    name_expressions: Iterable[str],
) -> Source:
    file = Path(os.path.abspath(path))
    folders = [file.parent, *_folders(include_dirs)]
    kept = []
    for option in _with_values(_words(options)):
        name, _, value = option.partition("=")
        if name in _ARCHITECTURE_OPTIONS:
            named = re.search(r"(?:sm|compute)_\w+", value)
            target = target if value == "native" else Target.parse(named[0] if named else value)
        elif option.startswith("-I"):
            folders.append(Path(os.path.abspath(option[2:])))
        else:
            kept.append(option)
    return Source(file, text.read(path), target, tuple(folders), tuple(kept), tuple(name_expressions))


def line_directive(path: Path) -> str:
    """Makes the compiler credit the text that follows to a file."""
    name = re.sub(r'["\\]', r"\\\g<0>", str(path)).replace("\n", " ")
    return f'#line 1 "{name}"\n'


def own_headers(source: Source) -> Iterator[tuple[str, Path]]:
    """The user's own files that an #include, a macro or an option names, by that name."""
    forced = "".join(f'#include "{name}"\n' for name in named_paths(source.options))
    seen, pending = {source.path}, [(source.path, forced + source.text), (Path.cwd() / "options", forced)]
    while pending:
        includer, code = pending.pop()
        for name in _INCLUDE.findall(code):
            candidates = (Path(os.path.normpath(folder / name)) for folder in (includer.parent, *source.folders))
            header = next(filter(os.path.isfile, candidates), None)
            # The compiler reports a header that cannot be read, if it turns out to be needed.
            with contextlib.suppress(LoadError, OSError):
                if header and header not in seen:
                    pending.append((header, text.read(header)))
                    seen.add(header)
            if header and header in seen:
                yield name, header


def marked_headers(source: Source) -> dict[str, Path]:
    """The user's own headers that are in UTF-16 or begin with a byte order mark, by the name that includes them."""
    return {name: path for name, path in own_headers(source) if not _starts_as_utf_8(path)}


def _starts_as_utf_8(path: Path) -> bool:
    return path.read_bytes().replace(b"\r\n", b"\n").startswith(text.read(path)[:2].encode())


def _folders(include_dirs: PathLike | Iterable[PathLike]) -> Iterator[Path]:
    for folder in [include_dirs] if isinstance(include_dirs, str | os.PathLike) else include_dirs:
        if not isinstance(folder, str | os.PathLike) or not os.path.isdir(folder):
            raise LoadError(f"the include folder {str(folder)!r} is not a folder; correct it or leave it out")
        yield Path(os.path.abspath(folder))


def _words(options: str | Iterable[str]) -> list[str]:
    try:
        words = shlex.split(options) if isinstance(options, str) else list(options)
    except ValueError as error:
        raise LoadError(f"cannot split the compiler options {options!r} ({error}); pass them as a list") from None
    for word in words:
        if not isinstance(word, str) or "\0" in word:
            raise LoadError(f"a compiler option is text such as '-DTILE=16', not {word!r}")
    return words


def _with_values(words: list[str]) -> Iterator[str]:
    """Join `-D X` and `-std c++20` into one word each, as NVRTC wants them."""
    remaining = iter(words)
    for word in remaining:
        if word in ("-D", "-U", "-I"):
            yield word + next(remaining, "")
        elif word in _VALUE_OPTIONS:
            yield f"{word}={next(remaining, '')}"
        else:
            yield word
