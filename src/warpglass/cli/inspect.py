"""Show each image in a file, and whether each GPU would load a cubin, compile PTX or fail."""

from __future__ import annotations

import argparse

from warpglass.cli.outputs import add_json_option, show_or_write
from warpglass.files import output
from warpglass.hardware.catalogue import all_gpus, find_gpu
from warpglass.report import images
from warpglass.toolchain.fatbin import read_units


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a program, a library, an object, a fat binary, a cubin or PTX")
    add("--gpu", action="append", help="a catalogue name or a TOML file; may be repeated (default: the catalogue)")
    add_json_option(add)


def run(arguments: argparse.Namespace) -> int:
    specs = [find_gpu(name) for name in arguments.gpu] if arguments.gpu else all_gpus()
    output.protect(arguments.file)
    found = read_units(arguments.file), specs
    return show_or_write(arguments, lambda: images.summary(*found), lambda: images.document(arguments.file, *found))
