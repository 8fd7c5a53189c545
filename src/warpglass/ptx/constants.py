"""Literals and constant expressions: C's operators over 64-bit integers and doubles."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from operator import add, and_, eq, ge, gt, le, lt, mul, ne, or_, sub, truediv, xor
from typing import Any, NamedTuple, TypeAlias

from warpglass.ptx import limits
from warpglass.ptx.lexer import Kind, Lexer, quote
from warpglass.ptx.syntax import Integer, Real

WARP_SZ = 32
_MASK = (1 << 64) - 1

_INTEGER = re.compile(r"(?:0[xX](?=[\da-fA-F])0*+([\da-fA-F]*+)|0[bB](?=[01])0*+([01]*+)|0++([0-7]*+)|([1-9]\d*+))(U?)")
_BASES = (16, 2, 8, 10)
_HEX_FLOAT = re.compile(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}")
_DECIMAL_FLOAT = re.compile(r"(?=\d*+[.eE])(?:\d++\.?+\d*+|\.\d++)(?:[eE][+-]?\d++)?")

_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS, 1) for symbol in symbols.split()}
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {"==": eq, "!=": ne, "<": lt, ">": gt, "<=": le, ">=": ge}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {"+": add, "-": sub, "*": mul, "/": truediv}
_BITWISE: dict[str, Callable[[int, int], int]] = {"&": and_, "|": or_, "^": xor}


class _Word(NamedTuple):
    """An `.s64` or a `.u64`."""

    value: int
    unsigned: bool = False


_Value: TypeAlias = _Word | Real


def constant(lexer: Lexer) -> Integer | Real:
    return _public(_conditional(lexer, 0))


def integer(lexer: Lexer) -> int:
    return _word(lexer, _conditional(lexer, 0)).value


def offset(lexer: Lexer) -> int:
    """The signed sum of any `+ 4` or `- 4` that follows."""
    return signed(integer(lexer)) if lexer.token in ("+", "-") else 0


def count(lexer: Lexer, wanted: str) -> int:
    """A bare integer literal, for where the next token may look like an operator."""
    return _word(lexer, _number(lexer, wanted)).value


def literal(text: str) -> Integer | Real | None:
    """The value of one unsigned literal, if `text` is that."""
    value = _literal(text)
    return None if value is None else _public(value)


def signed(value: int) -> int:
    return _wrap(value, unsigned=False).value


def as_float(real: Real) -> float:
    value: float = struct.unpack("<f" if real.width == 32 else "<d", real.bits.to_bytes(real.width // 8, "little"))[0]
    return value


def _double(value: float) -> Real:
    return Real(int.from_bytes(struct.pack("<d", value), "little"), 64)


def _wrap(value: int, unsigned: bool) -> _Word:
    value &= _MASK
    return _Word(value if unsigned or value < 1 << 63 else value - (1 << 64), unsigned)


def _public(value: _Value) -> Integer | Real:
    return value if isinstance(value, Real) else Integer(value.value)


def _word(lexer: Lexer, value: _Value) -> _Word:
    if isinstance(value, Real):
        raise lexer.error(f"expected an integer, found {as_float(value)}", "write a whole number without a point")
    return value


def _literal(text: str) -> _Value | None:
    if _HEX_FLOAT.fullmatch(text):
        return Real(int(text[2:], 16), 4 * len(text[2:]))
    if match := _INTEGER.fullmatch(text):
        for digits, base in zip(match.groups(), _BASES, strict=False):
            if digits is not None and len(digits) <= 64 and (value := int(digits or "0", base)) <= _MASK:
                return _Word(value, bool(match[5]) or value >= 1 << 63)
        return None
    return _double(float(text)) if _DECIMAL_FLOAT.fullmatch(text) else None


def _number(lexer: Lexer, wanted: str) -> _Value:
    text = lexer.expect_kind(Kind.NUMBER, wanted)
    value = _literal(text)
    if value is None:
        mend = "write an integer of at most 64 bits, a decimal fraction, 0f and 8 hex digits, or 0d and 16"
        raise lexer.error(f"{quote(text)} is not a valid number", mend)
    return value


def _conditional(lexer: Lexer, depth: int) -> _Value:
    condition = _binary(lexer, 1, depth)
    if not lexer.accept("?"):
        return condition
    first = _conditional(lexer, depth + 1)
    lexer.expect(":")
    second = _conditional(lexer, depth + 1)
    chosen = first if _word(lexer, condition).value else second
    if isinstance(first, Real) and isinstance(second, Real):
        return chosen
    return _wrap(_word(lexer, chosen).value, _word(lexer, first).unsigned | _word(lexer, second).unsigned)


def _binary(lexer: Lexer, lowest: int, depth: int) -> _Value:
    left = _unary(lexer, depth)
    while (level := _PRECEDENCE.get(lexer.token, 0)) >= lowest:
        symbol = lexer.take()
        right = _binary(lexer, level + 1, depth + 1)
        try:
            left = _apply(lexer, symbol, left, right)
        except ZeroDivisionError:
            raise lexer.error(f"'{symbol}' divides by zero in a constant", "correct the divisor") from None
    return left


def _unary(lexer: Lexer, depth: int) -> _Value:
    if depth > limits.EXPRESSION_DEPTH:
        raise lexer.error(f"an expression is nested more than {limits.EXPRESSION_DEPTH} deep", "simplify it")
    if lexer.token in ("+", "-", "!", "~"):
        symbol = lexer.take()
        return _prefixed(lexer, symbol, _unary(lexer, depth + 1))
    if lexer.accept("WARP_SZ"):
        return _Word(WARP_SZ)
    if not lexer.accept("("):
        return _number(lexer, "a constant")
    if lexer.token in (".s64", ".u64"):
        unsigned = lexer.take() == ".u64"
        lexer.expect(")")
        return _wrap(_word(lexer, _unary(lexer, depth + 1)).value, unsigned)
    value = _conditional(lexer, depth + 1)
    lexer.expect(")")
    return value


def _prefixed(lexer: Lexer, symbol: str, operand: _Value) -> _Value:
    if symbol == "+":
        return operand
    if symbol == "-" and isinstance(operand, Real):
        return Real(operand.bits ^ 1 << operand.width - 1, operand.width)
    value, unsigned = _word(lexer, operand)
    if symbol == "!":
        return _Word(int(not value))
    return _wrap(-value, unsigned) if symbol == "-" else _wrap(~value, unsigned=True)


def _apply(lexer: Lexer, symbol: str, left: _Value, right: _Value) -> _Value:
    if isinstance(left, Real) and isinstance(right, Real):
        if symbol in _COMPARISONS:
            return _Word(int(_COMPARISONS[symbol](as_float(left), as_float(right))))
        if symbol in _ARITHMETIC:
            return _double(_ARITHMETIC[symbol](as_float(left), as_float(right)))
    return _apply_to_words(symbol, _word(lexer, left), _word(lexer, right))


def _apply_to_words(symbol: str, left: _Word, right: _Word) -> _Word:
    if symbol in ("<<", ">>"):
        places = right.value % 64  # as in ptxas
        return _wrap(left.value << places if symbol == "<<" else left.value >> places, left.unsigned)
    if symbol in ("&&", "||"):
        return _Word(int(bool(left.value and right.value if symbol == "&&" else left.value or right.value)))
    unsigned = left.unsigned or right.unsigned or symbol == "%"
    a, b = _wrap(left.value, unsigned).value, _wrap(right.value, unsigned).value
    if symbol in _COMPARISONS:
        return _Word(int(_COMPARISONS[symbol](a, b)))
    if symbol == "%":
        return _wrap(a % b, unsigned)
    if symbol == "/":
        return _wrap(abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1), unsigned)
    return _wrap((_ARITHMETIC.get(symbol) or _BITWISE[symbol])(a, b), unsigned)
