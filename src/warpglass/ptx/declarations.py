"""Declarations of registers, variables and parameters, their initialisers, and the directives of a function."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple

from warpglass.errors import LoadError
from warpglass.ptx import constants, debug, limits
from warpglass.ptx.lexer import Kind, Lexer, quote
from warpglass.ptx.scopes import Meaning, Scope
from warpglass.ptx.syntax import (
    OPAQUE_TYPES,
    TYPE_BITS,
    Function,
    Integer,
    Real,
    Register,
    Relocation,
    Variable,
    Vector,
)

LINKAGES = (".extern", ".visible", ".weak", ".common")
SPACES = (".reg", ".global", ".const", ".shared", ".local", ".param", ".tex")

_HANDLE_BYTES = 8
_LANES = {".v2": 2, ".v4": 4}
_FLAG_DIRECTIVES = (".noreturn", ".explicitcluster", ".blocksareclusters")
_EXTENT_DIRECTIVES = ".maxntid .reqntid .reqnctapercluster"
_NUMBER_DIRECTIVES = """
    .maxnreg .minnctapersm .maxnctapersm .maxclusterrank .minperctamemory .abi_preserve .abi_preserve_control
    .local_maxnreg
"""
_MOST_VALUES = dict.fromkeys(_EXTENT_DIRECTIVES.split(), 3) | dict.fromkeys(_NUMBER_DIRECTIVES.split(), 1)

# Compilers write tables as long runs of decimal numbers, which are read without making tokens.
_DECIMAL_RUN = re.compile(r"(?:\s*+(?:0|-?[1-9]\d{0,17})\s*+,){1,4096}", re.ASCII)
_BYTE_MASKS = {0xFF << 8 * byte: byte for byte in range(8)}
_FLOAT_FORMATS = {"f16": "<e", "f32": "<f", "f64": "<d", "b32": "<f", "b64": "<d"}


@dataclass(slots=True)
class _Specifier:
    """What a declaration says before its first name."""

    space: str
    line: int
    is_extern: bool = False
    type: str = ""
    lanes: int = 1
    align: int = 0

    @property
    def element_bytes(self) -> int:
        return _HANDLE_BYTES if self.type in OPAQUE_TYPES else TYPE_BITS[self.type] // 8 * self.lanes

    def register(self, name: str) -> Register | Vector:
        if self.lanes == 1:
            return Register(name, self.type)
        return Vector(tuple(Register(f"{name}.{axis}", self.type) for axis in "xyzw"[: self.lanes]))


class Declarations:
    """Reads the declarations of one module."""

    def __init__(self, lexer: Lexer) -> None:
        self._lexer = lexer
        self._initializers: list[_Initializer] = []
        self._initialized_bytes = 0
        self.element_bytes: dict[Variable, int] = {}  # the stride of `name[index]`

    def statement(self, scope: Scope, variables: list[Variable], is_extern: bool) -> None:
        """Declares the names of one statement in `scope`, and adds those that are memory to `variables`."""
        specifier = self._specifier(is_extern)
        self._lexer.separated(lambda: self._declare(specifier, scope, variables))
        self._lexer.end_statement()

    def parameters(self, scope: Scope) -> list[Variable | Register]:
        """A list in parentheses, if one is next. A vector register counts as its elements."""
        if self._lexer.token != "(":
            return []
        groups = self._lexer.enclosed("(", lambda: self._parameter(scope), ")")
        return [parameter for group in groups for parameter in group]

    def directives(self) -> dict[str, tuple[int, ...]]:
        lexer = self._lexer
        found: dict[str, tuple[int, ...]] = {}
        while True:
            if lexer.accept(".language"):
                lexer.separated(lambda: lexer.take() if lexer.kind == Kind.STRING else constants.integer(lexer))
            elif lexer.token in _FLAG_DIRECTIVES:
                found[lexer.take()[1:]] = ()
            elif lexer.token in _MOST_VALUES:
                most = _MOST_VALUES[directive := lexer.take()]
                values = found[directive[1:]] = tuple(lexer.separated(lambda: constants.count(lexer, "a number")))
                if len(values) > most:
                    raise lexer.error(f"{directive} has {len(values)} values", f"give at most {most}")
                if directive == ".minperctamemory":
                    lexer.accept(";")
            elif not debug.skip_pragma(lexer):
                return found

    def link(self) -> None:
        for initializer in self._initializers:
            initializer.link()

    def skip_attributes(self) -> None:
        """`.managed` and `.unified` change nothing where host and device share their addresses."""
        while self._lexer.accept(".attribute"):
            self._lexer.enclosed("(", self._attribute, ")")

    def already_declared(self, name: str) -> LoadError:
        return self._lexer.error(f"{quote(name)} is declared twice in one scope", "rename or remove one of them")

    def _attribute(self) -> None:
        lexer = self._lexer
        if lexer.accept(".unified"):
            lexer.enclosed("(", lambda: constants.integer(lexer), ")")
        elif not lexer.accept(".managed"):
            raise lexer.unexpected(".managed or .unified")

    def _specifier(self, is_extern: bool) -> _Specifier:
        lexer = self._lexer
        specifier = _Specifier("", lexer.line_at(lexer.start), is_extern)
        while lexer.kind == Kind.DIRECTIVE:
            if lexer.token in SPACES and not specifier.space:
                specifier.space = lexer.take()[1:]
            elif (lexer.token[1:] in TYPE_BITS or lexer.token[1:] in OPAQUE_TYPES) and not specifier.type:
                specifier.type = lexer.take()[1:]
            elif not self._qualifier(specifier):
                raise lexer.unexpected("a name" if specifier.type else "a type such as .b32")
        if not (specifier.space and specifier.type):
            raise lexer.unexpected("a type such as .b32" if specifier.space else "a state space such as .global")
        if specifier.space == "tex":
            specifier.space, specifier.type = "global", "texref"
        if specifier.type in (OPAQUE_TYPES if specifier.space == "reg" else ("pred",)):
            raise lexer.error(f".{specifier.type} cannot be in .{specifier.space}", "change the type or the space")
        return specifier

    def _qualifier(self, specifier: _Specifier) -> bool:
        lexer = self._lexer
        if lexer.token in _LANES:
            specifier.lanes = _LANES[lexer.take()]
        elif lexer.token == ".attribute":
            self.skip_attributes()
        elif lexer.accept(".align"):
            specifier.align = self._alignment()
        elif lexer.accept(".ptr"):
            # The space and alignment after `.ptr` are those of the memory pointed to.
            if lexer.token in SPACES:
                lexer.take()
            if lexer.accept(".align"):
                constants.count(lexer, "an alignment")
        else:
            return False
        return True

    def _alignment(self) -> int:
        align = constants.count(self._lexer, "an alignment")
        if align.bit_count() != 1 or align > limits.ALIGNMENT:
            mend = f"use a power of two up to {limits.in_units(limits.ALIGNMENT)}"
            raise self._lexer.error(f"'.align {align}' is not a valid alignment", mend)
        return align

    def _parameter(self, scope: Scope) -> list[Variable | Register]:
        if self._lexer.token not in (".param", ".reg"):
            raise self._lexer.unexpected("a parameter that begins with .param or .reg")
        specifier = self._specifier(is_extern=False)
        name = self._lexer.expect_kind(Kind.NAME, "the parameter's name")
        is_register = specifier.space == "reg"
        declared = specifier.register(name) if is_register else self._variable(specifier, name, self._shape())
        if name != "_":
            self._add(scope, name, declared)
        if isinstance(declared, Vector):
            return [item for item in declared.items if isinstance(item, Register)]
        return [declared]

    def _declare(self, specifier: _Specifier, scope: Scope, variables: list[Variable]) -> None:
        lexer = self._lexer
        name = lexer.expect_kind(Kind.NAME, "a name")
        if lexer.accept("<"):
            if name in scope.ranges:
                raise self.already_declared(f"{name}<>")
            scope.ranges[name] = constants.count(lexer, "a count"), self._maker(specifier, variables)
            lexer.expect(">")
        elif specifier.space == "reg":
            self._add(scope, name, specifier.register(name))
        else:
            self._define(specifier, name, scope, variables)

    def _maker(self, specifier: _Specifier, variables: list[Variable]) -> Callable[[str], Meaning]:
        def make_variable(name: str) -> Variable:
            variables.append(self._variable(specifier, name, []))
            return variables[-1]

        return specifier.register if specifier.space == "reg" else make_variable

    def _add(self, scope: Scope, name: str, meaning: Meaning) -> None:
        if scope.find_here(name):
            raise self.already_declared(name)
        scope.names[name] = meaning

    def _define(self, specifier: _Specifier, name: str, scope: Scope, variables: list[Variable]) -> None:
        """An `.extern` declaration and the definition, in either order, are one variable."""
        shape = self._shape()
        variable = self._variable(specifier, name, shape)
        earlier = scope.names.get(name)
        if not (isinstance(earlier, Variable) and (earlier.is_extern or variable.is_extern)):
            self._add(scope, name, variable)
            variables.append(variable)
        elif not variable.is_extern:
            for attribute in fields(Variable):
                setattr(earlier, attribute.name, getattr(variable, attribute.name))
            variable = earlier
        if self._lexer.accept("="):
            self._initialize(variable, shape + [specifier.lanes] * (specifier.lanes > 1), scope)

    def _shape(self) -> list[int]:
        lexer = self._lexer
        shape: list[int] = []
        while lexer.accept("["):
            extent = 0 if lexer.token == "]" and not shape else constants.integer(lexer)
            if extent < (1 if shape else 0):
                raise lexer.error(f"an array cannot have {extent} elements", "give it a positive size")
            if len(shape) == limits.ARRAY_DIMENSIONS:
                raise lexer.error(f"an array has more than {limits.ARRAY_DIMENSIONS} dimensions", "flatten it")
            shape.append(extent)
            lexer.expect("]")
        return shape

    def _variable(self, specifier: _Specifier, name: str, shape: list[int]) -> Variable:
        element = specifier.element_bytes
        size, align = element * math.prod(shape), specifier.align or element
        variable = Variable(name, specifier.space, specifier.type, size, align, specifier.line)
        variable.is_array, variable.is_extern = bool(shape), specifier.is_extern
        self._check_size(variable)
        self.element_bytes[variable] = element
        return variable

    def _check_size(self, variable: Variable) -> None:
        if variable.size > limits.VARIABLE_BYTES:
            cause = f"{quote(variable.name)} is over the limit of {limits.in_units(limits.VARIABLE_BYTES)}"
            raise self._lexer.error(cause, "make it smaller, or pass the memory as a kernel argument")

    def _initialize(self, variable: Variable, shape: list[int], scope: Scope) -> None:
        if variable.space not in ("global", "const") or variable.is_extern:
            kind = "extern" if variable.is_extern else variable.space
            cause = f"the .{kind} variable {quote(variable.name)} cannot have an initialiser"
            raise self._lexer.error(cause, "remove it, or define the variable in .global or .const")
        if variable.type in OPAQUE_TYPES:
            self._lexer.enclosed("{", self._skip_property, "}")
            return
        initializer = _Initializer(self._lexer, variable, scope, limits.INITIALIZED_BYTES - self._initialized_bytes)
        initializer.read(shape)
        self._initializers.append(initializer)
        self._initialized_bytes += len(variable.initial)
        self._check_size(variable)

    def _skip_property(self) -> None:
        """`filter_mode = nearest` and its like."""
        lexer = self._lexer
        lexer.expect_kind(Kind.NAME, "a property such as filter_mode")
        lexer.expect("=")
        if lexer.kind == Kind.NAME:
            lexer.take()
        else:
            constants.constant(lexer)


class _Reference(NamedTuple):
    """A `Relocation` whose target is still a name, since it may be declared later."""

    name: str
    position: int
    relocation: Callable[[Variable | Function], Relocation]


class _Initializer:
    """What follows `=` in one declaration, as bytes and relocations. The module may have `room` more bytes of them."""

    def __init__(self, lexer: Lexer, variable: Variable, scope: Scope, room: int) -> None:
        self._lexer, self._variable, self._scope, self._room = lexer, variable, scope, room
        self._width = TYPE_BITS[variable.type] // 8
        self._data = bytearray()
        self._references: list[_Reference] = []

    def read(self, shape: list[int]) -> None:
        """A first extent of 0 is open, and the values then give the variable its size."""
        scalars = self._list(shape) if shape else self._scalar()
        self._variable.initial = bytes(self._data)
        self._variable.size = self._variable.size or scalars * self._width

    def link(self) -> None:
        """Resolves addresses, once every name is declared."""
        self._variable.relocations = tuple(each.relocation(self._target(each)) for each in self._references)

    def _target(self, reference: _Reference) -> Variable | Function:
        target = self._scope.find(reference.name)
        if isinstance(target, Function) or (isinstance(target, Variable) and target.space in ("global", "const")):
            return target
        cause = f"{quote(reference.name)} in an initialiser is not a function or a .global or .const variable"
        raise self._lexer.error(cause, "declare it as one, or correct the name", reference.position)

    def _list(self, shape: list[int]) -> int:
        """Reads `{...}` and returns how many scalars its elements span.

        The manual pads a short inner list with zeros, but ptxas lays the values end to end, and the GPU sees that.
        """
        lexer = self._lexer
        elements = 0
        lexer.expect("{")
        while lexer.token != "}":
            if len(shape) > 1:
                self._list(shape[1:])
                elements += 1
            else:
                elements += self._scalars()
            if 0 < shape[0] < elements:
                cause = f"the initialiser of {quote(self._variable.name)} has more than {shape[0]} elements"
                raise lexer.error(cause, "remove some, or enlarge the array")
            if not lexer.accept(","):
                break
        lexer.expect("}")
        return elements * math.prod(shape[1:])

    def _scalars(self) -> int:
        lexer = self._lexer
        run = None if "f" in self._variable.type else _DECIMAL_RUN.match(lexer.text, lexer.start)
        if run is None:
            return self._scalar()
        values = run[0][:-1].split(",")
        lexer.seek(run.end() - 1)
        self._append(b"".join([_low_bytes(int(value), self._width) for value in values]))
        return len(values)

    def _scalar(self) -> int:
        lexer = self._lexer
        masked = lexer.kind == Kind.NUMBER and lexer.peek() == "("
        shift = self._open_mask() if masked else 0
        if lexer.kind == Kind.NAME and lexer.token != "WARP_SZ":
            if not masked and self._width not in (4, 8):
                cause = f"the address of {quote(lexer.token)} does not fit .{self._variable.type}"
                raise lexer.error(cause, "use .u64, or pick a byte with 0xFF(name)", lexer.start)
            self._references.append(self._reference(1 if masked else self._width, shift))
            data = bytes(self._width)
        elif masked:
            data = _low_bytes(constants.integer(lexer) >> 8 * shift & 0xFF, self._width)
        else:
            data = self._encode(constants.constant(lexer))
        if masked:
            lexer.expect(")")
        self._append(data)
        return 1

    def _open_mask(self) -> int:
        mask = constants.count(self._lexer, "a mask")
        if mask not in _BYTE_MASKS:
            raise self._lexer.error(f"the mask {mask:#x} does not select one byte", "use 0xFF, 0xFF00 and so on")
        self._lexer.expect("(")
        return _BYTE_MASKS[mask]

    def _reference(self, size: int, shift: int) -> _Reference:
        lexer = self._lexer
        position, name, addend = lexer.start, lexer.take(), 0
        generic = name == "generic" and lexer.accept("(")
        if generic:
            name = lexer.expect_kind(Kind.NAME, "a variable's name")
            addend = constants.offset(lexer)
            lexer.expect(")")
        addend += constants.offset(lexer)
        relocation = partial(Relocation, len(self._data), size, addend=addend, generic=generic, shift=shift)
        return _Reference(name, position, relocation)

    def _encode(self, value: Integer | Real) -> bytes:
        kind = self._variable.type
        if isinstance(value, Integer) and kind not in ("f32", "f64"):
            return _low_bytes(value.value, self._width)
        number = float(value.value) if isinstance(value, Integer) else constants.as_float(value)
        if kind not in _FLOAT_FORMATS:
            cause = f"{number} cannot initialise the .{kind} variable {quote(self._variable.name)}"
            raise self._lexer.error(cause, "write an integer, or change the type")
        if isinstance(value, Real) and value.width <= 8 * self._width:
            return _low_bytes(value.bits, self._width)  # ptxas does not convert `0f...` for a 64-bit variable
        try:
            return struct.pack(_FLOAT_FORMATS[kind], number)
        except OverflowError:
            return struct.pack(_FLOAT_FORMATS[kind], math.copysign(math.inf, number))

    def _append(self, data: bytes) -> None:
        if len(self._data) + len(data) > self._room:
            limit = limits.in_units(limits.INITIALIZED_BYTES)
            cause = f"{quote(self._variable.name)} takes the module's initialised data over the limit of {limit}"
            raise self._lexer.error(cause, "pass the data as a kernel argument")
        self._data += data


def _low_bytes(value: int, width: int) -> bytes:
    return (value & (1 << 8 * width) - 1).to_bytes(width, "little")
