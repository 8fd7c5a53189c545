"""The operands of an instruction: a cache for the common ones, and a full reader for the rest."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from warpglass.errors import LoadError
from warpglass.ptx import constants, syntax
from warpglass.ptx.lexer import NAME, Kind, Lexer, quote
from warpglass.ptx.scopes import Meaning, Scope
from warpglass.ptx.syntax import Address, Function, Integer, Operand, Register, Special, Symbol, Variable, Vector

_NAME = re.compile(NAME, re.ASCII)
_DECIMAL = r"(?:0|-?[1-9]\d{0,17})"
_COMMON = re.compile(
    rf"\s*+(?:({_DECIMAL})|\[\s*+({NAME})\s*+(?:\+\s*+({_DECIMAL})\s*+)?\]|\{{([^{{}}]++)\}}|(0\w++))\s*+",
    re.ASCII,
)
_COMPONENTS = {f".{letter}": index for letters in ("xyzw", "rgba") for index, letter in enumerate(letters)}
_SELECTOR = re.compile(r"\.(?:b[0-7]{1,4}|h[0-3]{1,2})")


class OperandCache(dict[str, Operand]):
    """Registers, numbers, and addresses and vectors of them, by their text. Any other text is a `KeyError`."""

    __slots__ = ("scope",)

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def __missing__(self, text: str) -> Operand:
        register = self.scope.find(text.strip(" \t\n"))
        operand = register if isinstance(register, Register) else self._other(text)
        if operand is None:
            raise KeyError(text)
        self[text] = operand
        return operand

    def _other(self, text: str) -> Operand | None:
        match = _COMMON.fullmatch(text)
        if match is None:
            return None
        decimal, base, offset, items, number = match.groups()
        if decimal:
            return Integer(int(decimal))
        if base:
            found = self.scope.find(base)
            return Address(found, int(offset or 0)) if isinstance(found, Register | Variable) else None
        if items:
            return None if "[" in items else Vector(tuple([self[item] for item in items.split(",")]))
        return constants.literal(number)


class LateName(NamedTuple):
    """A bare name, which a label further down may yet claim."""

    name: str
    position: int
    otherwise: Symbol | None = None


def undeclared(lexer: Lexer, name: str, position: int) -> LoadError:
    mend = "declare it with .reg, or check the count in its <>" if name[0] == "%" else "declare it, or correct the name"
    return lexer.error(f"{quote(name)} is not declared", mend, position)


class OperandReader:
    """Reads the guard and the operands of one instruction."""

    def __init__(self, lexer: Lexer, scope: Scope, element_bytes: Mapping[Variable, int]) -> None:
        self._lexer, self._scope, self._element_bytes = lexer, scope, element_bytes
        self._opcode = [""]
        # Instructions to run first, which put in a register what no operand can express.
        self.preparation: list[tuple[str, tuple[Operand, ...]]] = []

    def guard(self) -> Register:
        special = self._scope.find(self._lexer.token)
        if special != Special("%is_explicit_cluster"):
            return self._register()
        predicate = Register(self._lexer.take(), "pred")
        self.preparation.append(("mov.pred", (predicate, Special(predicate.name))))
        return predicate

    def operands(self, opcode: str) -> list[Operand | LateName]:
        """Every operand, and the `;`."""
        lexer = self._lexer
        self._opcode = opcode.replace("::", ".").split(".")
        operands = [] if lexer.token in (";", "}", "") else lexer.separated(self._operand)
        lexer.end_statement()
        return operands

    def _register(self) -> Register:
        position = self._lexer.start
        found = self._meaning()
        if not isinstance(found, Register):
            self._lexer.seek(position)
            raise self._lexer.unexpected("a register declared with .reg")
        return found

    def _operand(self) -> Operand | LateName:
        lexer = self._lexer
        if lexer.token == "[":
            return self._address()
        if lexer.token == "(" and (self._opcode[0] == "call" or lexer.peek() == ")" or _is_name(lexer.peek())):
            items = lexer.enclosed("(", self._value, ")")
            parts = [part for item in items for part in (item.items if isinstance(item, Vector) else [item])]
            return syntax.Group(tuple(parts))
        if _is_name(lexer.token) and lexer.token != "_" and lexer.peek() in (",", ";"):
            found = self._scope.find(lexer.token)
            if found is None or isinstance(found, Variable | Function):
                position = lexer.start
                return LateName(lexer.take(), position, None if found is None else Symbol(found))
        first = self._value()
        return syntax.Pair(first, self._scalar()) if lexer.accept("|") else first

    def _value(self) -> Operand:
        lexer = self._lexer
        return Vector(tuple(lexer.enclosed("{", self._scalar, "}"))) if lexer.token == "{" else self._scalar()

    def _scalar(self) -> Operand:
        lexer = self._lexer
        if lexer.accept("_"):
            return syntax.Sink()
        if lexer.token in ("!", "-") and _is_name(lexer.peek()):
            prefix = lexer.take()
            return syntax.Modified(self._register(), prefix, self._selector())
        if _is_name(lexer.token):
            return self._generic() if lexer.token == "generic" and lexer.peek() == "(" else self._named()
        if lexer.kind != Kind.NUMBER and lexer.token not in ("WARP_SZ", "(", "+", "-", "!", "~"):
            raise lexer.unexpected("an operand")
        return constants.constant(lexer)

    def _named(self) -> Operand:
        lexer = self._lexer
        found = self._meaning()
        if isinstance(found, Variable) and lexer.accept("["):
            return self._element(found)
        if isinstance(found, Variable | Function):
            return Symbol(found, constants.offset(lexer))
        if isinstance(found, Register):
            if selector := self._selector():
                return syntax.Modified(found, selector=selector)
            if lexer.token in ("+", "-"):
                return syntax.Displaced(found, constants.offset(lexer))
        return found

    def _meaning(self) -> Meaning | Operand:
        """What the next name stands for, with the component of a vector picked."""
        lexer = self._lexer
        position = lexer.start
        name = lexer.expect_kind(Kind.NAME, "a name")
        found = self._scope.find(name)
        if found is None:
            raise lexer.unexpected("';'") if lexer.kind == Kind.END else undeclared(lexer, name, position)
        if not isinstance(found, Vector) or lexer.kind != Kind.DIRECTIVE:
            return found
        component = lexer.take()
        if _COMPONENTS.get(component, len(found.items)) >= len(found.items):
            valid = ", ".join(list(_COMPONENTS)[: len(found.items)])
            raise lexer.error(f"{quote(name)} has no component {quote(component)}", f"use one of {valid}")
        return found.items[_COMPONENTS[component]]

    def _selector(self) -> str:
        return self._lexer.take()[1:] if _SELECTOR.fullmatch(self._lexer.token) else ""

    def _element(self, array: Variable) -> Operand:
        """What follows `array[`: the element's address for `mov` and `cvta`, and the element for the rest."""
        lexer = self._lexer
        takes_address = self._opcode[0] in ("mov", "cvta")
        if _is_name(lexer.token):
            pointer = self._indexed(array, generic=not takes_address and array.space not in self._opcode)
            lexer.expect("]")
            return pointer if takes_address else Address(pointer)
        offset = constants.signed(constants.integer(lexer)) * self._element_bytes[array]
        lexer.expect("]")
        return Symbol(array, offset) if takes_address else Address(array, offset)

    def _indexed(self, array: Variable, generic: bool) -> Register:
        """A new register with the address of `array[index+offset]`. As in ptxas, that sum is unsigned."""
        index = self._register()
        narrow = f"u{syntax.TYPE_BITS[index.type]}"
        total, wide, pointer = (Register(f"{array.name}[{index.name}]", kind) for kind in (narrow, "u64", "u64"))
        self.preparation += [
            (f"add.{narrow}", (total, index, Integer(constants.offset(self._lexer)))),
            (f"cvt.u64.{narrow}", (wide, total)),
            (f"cvta.{array.space}.u64" if generic else "mov.u64", (pointer, Symbol(array))),
            ("mad.lo.u64", (pointer, wide, Integer(self._element_bytes[array]), pointer)),
        ]
        return pointer

    def _generic(self) -> Symbol:
        lexer = self._lexer
        lexer.take()
        lexer.expect("(")
        target = self._meaning()
        if not isinstance(target, Variable | Function):
            raise lexer.error("generic() is given a register", "give it a variable, or use cvta")
        offset = constants.offset(lexer)
        lexer.expect(")")
        return Symbol(target, offset + constants.offset(lexer), generic=True)

    def _address(self) -> Address:
        lexer = self._lexer
        lexer.expect("[")
        if _is_name(lexer.token):
            position = lexer.start
            base = self._meaning()
            if not isinstance(base, Register | Variable):
                lexer.seek(position)
                raise lexer.unexpected("a register or a variable as an address")
            offset = constants.offset(lexer)
        else:
            base, offset = None, constants.integer(lexer)
        rest = lexer.separated(self._value) if lexer.accept(",") else []
        lexer.expect("]")
        lexer.accept(".unified")
        return Address(base, offset, tuple(rest))


def _is_name(token: str) -> bool:
    return token != "WARP_SZ" and _NAME.match(token) is not None
