"""A CUDA program's command line: its sources, nvcc's flags, and then its own arguments."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from warpglass.errors import LoadError
from warpglass.hardware.spec import GpuSpec
from warpglass.hardware.targets import Target

SOURCE_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
# NVIDIA's closed libraries ship machine code and no PTX that we could run.
CLOSED_LIBRARIES = ("cublas", "cudnn", "cufft", "curand", "cusolver", "cusparse", "cutensor", "nccl", "npp", "nvjpeg")

_OBJECT_SUFFIXES = (".o", ".a", ".so")
_LONG_NAMES = {
    "--include-path": "-I",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--library-path": "-L",
    "--library": "-l",
    "--optimize": "-O",
    "--output-file": "-o",
    "--gpu-architecture": "-arch",
    "--gpu-code": "-code",
    "--generate-code": "-gencode",
    "--compiler-options": "-Xcompiler",
    "--linker-options": "-Xlinker",
    "--ptxas-options": "-Xptxas",
    "--compiler-bindir": "-ccbin",
    "--relocatable-device-code": "-rdc",
    "--pre-include": "-include",
    "--system-include": "-isystem",
}
_WITH_VALUE = {
    *_LONG_NAMES.values(),
    *("-std", "-x", "-cudart", "-maxrregcount", "-default-stream", "-fmad", "-ftz", "-prec-div", "-prec-sqrt"),
    *("-Xcudafe", "-diag-suppress", "-Werror", "-threads", "-Xnvlink", "-Xfatbin", "-split-compile"),
}
_SWITCHES = {
    *("-use_fast_math", "-expt-relaxed-constexpr", "-extended-lambda", "-expt-extended-lambda", "-lineinfo", "-G"),
    *("-generate-line-info", "-Wno-deprecated-gpu-targets", "-allow-unsupported-compiler", "-m64", "-g", "-w"),
    *("-restrict", "-res-usage", "-resource-usage", "-dlto", "-device-debug", "-forward-unknown-to-host-compiler"),
}
_DOUBTFUL = ("-o", "-x", "-g", "-w", "-l", "-threads")
_TARGET = re.compile(r"(?:sm|compute)_\d+[af]?")
_JOINED = re.compile(r"(-[IDULlO])(.+)", re.DOTALL)
_USUAL_LIBRARY = re.compile(
    rf"m|stdc\+\+|dl|rt|pthread|gomp|cuda|cudart.*|cudadevrt|nvrtc|({'|'.join(CLOSED_LIBRARIES)})\w*"
)
_REPLACED_LIBRARY = re.compile(rf"cuda|cudart.*|cudadevrt|({'|'.join(CLOSED_LIBRARIES)})\w*")
_DEBUG, _RESOURCE_USAGE = ("-G", "-device-debug"), ("-res-usage", "-resource-usage")
# These are ours to decide.
_DROPPED = ("-o", "-cudart", "-lineinfo", "-generate-line-info", "-dlto", "-Xnvlink", *_DEBUG, *_RESOURCE_USAGE)


class Image(NamedTuple):
    """What nvcc would embed: `code`, a cubin's or PTX's target, compiled from the source as it is for `virtual`."""

    virtual: Target
    code: str

    @property
    def is_cubin(self) -> bool:
        return self.code.startswith("sm_")


def _images(architecture: str, codes: Sequence[str]) -> list[Image]:
    """There are none for -arch=native or -arch=all, which have code for any GPU."""
    if not (named := _TARGET.search(architecture)):
        return []
    target = Target.parse(named[0])
    if codes:
        return [Image(target, code) for code in codes]
    images = [Image(target, named[0]), Image(target, target.virtual_name)]
    if named[0].startswith("sm_") and target.suffix == "a":
        images.append(Image(plain := Target(target.capability), plain.virtual_name))
    return list(dict.fromkeys(images))


@dataclass
class Recipe:
    sources: list[str] = field(default_factory=list)
    objects: list[str] = field(default_factory=list)
    compile_flags: list[str] = field(default_factory=list)
    link_flags: list[str] = field(default_factory=list)
    generated: list[Image] = field(default_factory=list)  # by -gencode
    architecture: str = ""
    codes: list[str] = field(default_factory=list)
    host_compiler: str = "g++"
    reports_resources: bool = False

    def target_for(self, spec: GpuSpec) -> Target:
        """That of the image which the driver would load: a cubin before PTX, and the newest. By default the GPU's."""
        images = [*self.generated, *_images(self.architecture, self.codes)]
        if not images or self.architecture in ("native", "all", "all-major"):
            return Target.best_for(spec)
        usable = [(each.is_cubin, Target.parse(each.code), each.virtual) for each in images]
        if not (usable := [each for each in usable if each[1].runs_on(spec, cubin=each[0])]):
            asked = ", ".join(f"{'a cubin' if each.is_cubin else 'PTX'} for {each.code}" for each in images)
            raise LoadError(
                f"no kernel image is available for {spec.name}: the flags ask for {asked}; "
                f"pass -arch={Target.best_for(spec)}, or choose another GPU with --gpu"
            )
        return max(usable, key=lambda each: (each[0], each[1].capability, ("", "f", "a").index(each[1].suffix)))[2]

    def _add_flag(self, name: str, value: str | None) -> None:
        if value is None:
            self.compile_flags += [name] * (name not in _DROPPED)
        elif name == "-arch":
            self.architecture = value
        elif name == "-code":
            self.codes += _TARGET.findall(value)
        elif name == "-gencode":
            architecture, *codes = _TARGET.findall(value) or [""]
            self.generated += _images(architecture, codes)
        elif name == "-l":
            self.link_flags += [f"-l{each}" for each in value.split(",") if not _REPLACED_LIBRARY.fullmatch(each)]
        elif name == "-L":
            self.link_flags += [f"-L{value}", "-Xlinker", f"-rpath={Path(value).absolute()}"]
        elif name == "-Xlinker":
            self.link_flags.append(f"-Wl,{value}")
        elif name not in _DROPPED:
            self.compile_flags += [name, value]
            if name == "-Xcompiler":
                self.link_flags += re.findall(r"-fopenmp|-pthread", value)
            elif name == "-ccbin":
                self.host_compiler = str(Path(value, "g++")) if Path(value).is_dir() else value
        if name in _DEBUG:  # debug code is slow to run, and differs in its results only by this
            self.compile_flags.append("-fmad=false")
        is_verbose = name == "-Xptxas" and not {"-v", "--verbose"}.isdisjoint(re.split("[, ]", value or ""))
        self.reports_resources |= is_verbose or name in _RESOURCE_USAGE


def parse(words: Sequence[str]) -> tuple[Recipe, list[str]]:
    """The program's arguments follow `--`; with none, they begin at the first word that is no source or usual flag."""
    recipe, is_marked = Recipe(), "--" in words
    end = words.index("--") if is_marked else _first_argument(words)
    for _, name, value in _flags(words[:end]):
        if not name.startswith("-") and name.endswith(SOURCE_SUFFIXES):
            recipe.sources.append(name)
        elif not name.startswith("-") and name.endswith(_OBJECT_SUFFIXES):
            recipe.objects.append(name)
        elif not name.startswith("-") or (name in _WITH_VALUE and value is None):
            cause = f"{name} is neither a source nor a whole flag of nvcc"
            raise LoadError(f"{cause}; put the program's arguments after --")
        else:
            recipe._add_flag(name, value)
    return recipe, list(words[end + is_marked :])


def _first_argument(words: Sequence[str]) -> int:
    """A flag that either might take, such as -g or -o, is nvcc's where a source or a usual flag follows it."""
    doubtful = None
    for index, name, value in _flags(words):
        if _is_usual(name, value) or (not name.startswith("-") and name.endswith(SOURCE_SUFFIXES + _OBJECT_SUFFIXES)):
            doubtful = None
            continue
        doubtful = doubtful or index
        if name not in _DOUBTFUL:
            break
    return doubtful or len(words)


def _is_usual(name: str, value: str | None) -> bool:
    """Whether a flag is hardly the program's own."""
    if name == "-l":
        return bool(_USUAL_LIBRARY.fullmatch(value or ""))
    if name == "-O":
        return value in ("0", "1", "2", "3")
    return name not in _DOUBTFUL and name in (_SWITCHES if value is None else _WITH_VALUE)


def _flags(words: Sequence[str]) -> Iterator[tuple[int, str, str | None]]:
    """Each word's place, its short name and its value, which may be the next word."""
    places = iter(enumerate(words))
    for index, word in places:
        name, equals, value = word.partition("=")
        name = _LONG_NAMES.get(name, name[1:] if name.startswith("--") else name)
        if name in _WITH_VALUE:
            yield index, name, value if equals else next(places, (0, None))[1]
        elif name in _SWITCHES and not equals:
            yield index, name, None
        elif joined := _JOINED.fullmatch(word):
            yield index, joined[1], joined[2]
        else:
            yield index, word, None
