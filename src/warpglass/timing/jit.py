"""Turns the model's inner loops, which are plain Python over NumPy's structured arrays, into native functions.

They allocate nothing. Numbers are 64-bit integers or floats, and a variable keeps the kind that it starts with. Arrays
are contiguous. An index is neither checked nor counted from the end, and a slice is only ever filled with zeros.
"""

from __future__ import annotations

import ast
import ctypes
import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from warpglass.codegen import jit, ops
from warpglass.codegen.builder import Unit, building, current
from warpglass.codegen.flow import Exit, Variable, forever, leave, otherwise, region, scratch, when
from warpglass.codegen.routine import Native
from warpglass.codegen.types import F64, PTR, S64, Type
from warpglass.codegen.value import Value, as_value, compute, constant, data
from warpglass.files import cache

Array: TypeAlias = np.ndarray[Any, Any]
Row: TypeAlias = Any  # an element of a structured array, whose fields compiled code reads as attributes

i4, i8, f8 = np.int32, np.int64, np.float64

GOLDEN_RATIO = 0.618034  # The fractions of its multiples spread evenly.
_MIXER = 0x2545_F491_4F6C_DD1D
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_WORD = 8
_RESULT_WORDS = 4
_KINDS: dict[str, Any] = {"i": "s", "u": "u", "b": "u", "f": "f"}
_OPERATORS: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATORS |= {ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod}
_OPERATORS |= {ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor, ast.Invert: operator.inv}
_OPERATORS |= {ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.USub: operator.neg}
_OPERATORS |= {ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le}
_OPERATORS |= {ast.Gt: operator.gt, ast.GtE: operator.ge}


@functools.cache
def _sources() -> str:
    """A function may take its constants from any of these."""
    package = Path(__file__).parent
    return cache.digest(*map(Path.read_bytes, [*sorted(package.rglob("*.py")), package.parent / "toolchain/sass.py"]))


@functools.cache
def _entry(function: Callable[..., Any], arrays: tuple[tuple[str, np.dtype[Any], int], ...]) -> Callable[..., int]:
    def body(table: Value, *numbers: Value) -> Value:
        arguments = [Table(arrays, table), *numbers][: function.__code__.co_argcount]
        result = Translation(current().unit).call(function, arguments)
        return as_value(0 if result is None else result, S64)

    key = f"{function.__name__} {function.__module__} {cache.digest(arrays, _sources())}"
    return _Entry(*jit.link([Native(key, body, (PTR, S64, S64), S64, function.__module__)]))


def compiled(function: Callable[..., int | None], arrays: Any) -> Callable[..., int]:
    """A function of a named tuple of arrays and of up to two integers, bound to the arrays. It gives up the GIL."""
    assert all(array.flags.c_contiguous for array in arrays)
    entry = _entry(function, tuple((name, array.dtype, array.ndim) for name, array in arrays._asdict().items()))
    table = np.array([word for array in arrays for word in (array.ctypes.data, *array.shape)], np.uint64)
    address = table.ctypes.data

    def call(first: int = 0, second: int = 0, kept_alive: object = (arrays, table)) -> int:
        return entry(address, first, second)

    return call


def layout(**fields: Any) -> np.dtype[Any]:
    """A structured type. Each keyword is a type, or a type and a length."""
    return np.dtype([(name, *(kind if isinstance(kind, tuple) else (kind,))) for name, kind in fields.items()], True)


def one_row(**values: float) -> Array:
    """Each field is an integer or a float, as its value is."""
    return np.array([tuple(values.values())], [(name, type(value)) for name, value in values.items()])


def each(kind: Any, names: str) -> dict[str, Any]:
    """Several fields of one type, for `layout`."""
    return dict.fromkeys(names.split(), kind)


def concatenated(parts: Sequence[Array]) -> Array:
    """NumPy copies structured arrays field by field, and bytes several times as fast."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def prefetch(row: Row) -> None:
    """Has the host fetch a row into its cache. Only native code does anything."""


def scramble(number: int) -> int:
    """31 bits that depend on all of a number's."""
    bits = (number ^ (number >> 29 & (1 << 35) - 1)) * _MIXER
    return (bits ^ (bits >> 32 & (1 << 32) - 1)) * _MIXER >> 33 & (1 << 31) - 1


count_bits = int.bit_count


class View(NamedTuple):
    """An array, or without a shape one of its rows."""

    dtype: np.dtype[Any]
    pointer: Value
    shape: tuple[Value, ...]


class Table(NamedTuple):
    """A named tuple of arrays, each with its type and rank. `pointer` leads to their addresses and shapes, in order."""

    arrays: tuple[tuple[str, np.dtype[Any], int], ...]
    pointer: Value


def _words(item: Any) -> list[Value]:
    if isinstance(item, tuple):
        return [word for part in item for word in _words(part)]
    return [item] if isinstance(item, Value) else []


def _with_words(like: Any, words: Iterator[Any]) -> Any:
    """Something of the same structure, whose run-time values are the next of these."""
    if isinstance(like, tuple):
        return tuple.__new__(type(like), [_with_words(part, words) for part in like])
    return next(words) if isinstance(like, Value) else like


def _structure(item: Any) -> Any:
    return _with_words(item, itertools.repeat(None))


def _number(item: Any, kind: Type | None = None) -> Any:
    """Python's numbers become run-time ones. An integer may stand for a float, and never the other way round."""
    if isinstance(item, int | float):
        item = constant(item, F64) if isinstance(item, float) else constant(int(item), S64)
    if type(item) is tuple:
        return tuple(map(_number, item))
    if kind and item.type.is_float and not kind.is_float:
        raise TypeError("a float is given where an integer has been")
    return item.to(kind) if kind else item


def _alike(items: Sequence[Any]) -> list[Value]:
    values = list(map(_number, items))
    return [value.to(F64) for value in values] if any(value.type.is_float for value in values) else values


def _truth(item: Any) -> Value:
    truth: Value = _number(item) != 0
    return truth


def _binary(function: Any, *operands: Any) -> Any:
    """Quotients round down and remainders are never negative, as Python's are for a positive divisor."""
    if not any(isinstance(each, Value) for each in operands):
        return function(*operands)
    a, b = _alike(operands)
    if function is operator.truediv:
        return a.to(F64) / b.to(F64)
    if function not in (operator.floordiv, operator.mod):
        result = function(a, b)
        return result if result.type.is_float else result.to(S64)
    if a.type.is_float:
        quotient = ops.intrinsic("floor", a / b)
    elif isinstance(divisor := operands[1], int) and divisor.bit_count() == 1:
        quotient = a >> divisor.bit_length() - 1
    else:
        quotient = a // b + (a % b >> 63)
    return quotient if function is operator.floordiv else a - quotient * b


def _element_type(dtype: np.dtype[Any]) -> Type:
    return Type(_KINDS[dtype.kind], 8 * dtype.itemsize)


def _read(item: Any) -> Any:
    if not isinstance(item, View) or item.shape or item.dtype.names:
        return item
    return item.pointer.load(_element_type(item.dtype)).to(F64 if item.dtype.kind == "f" else S64)


def _bytes(view: View, shape: Sequence[Value]) -> Value:
    return functools.reduce(operator.mul, shape, constant(view.dtype.itemsize, S64))


def _member(owner: Any, name: str) -> Any:
    if isinstance(owner, View):
        kind, offset = cast(Any, owner.dtype.fields)[name][:2]
        return View(kind.base, owner.pointer + offset, _number(kind.shape))
    if not isinstance(owner, Table):
        return getattr(owner, name)
    index = [each[0] for each in owner.arrays].index(name)
    first, (_, dtype, rank) = sum(1 + each[2] for each in owner.arrays[:index]), owner.arrays[index]
    pointer, *shape = (
        compute(kind, f"load {kind.ir}, {owner.pointer + _WORD * word}, !invariant.load !{{}}")
        for word, kind in enumerate([PTR, *[S64] * rank], first)
    )
    return View(dtype, pointer, tuple(shape))


def _item(owner: Any, index: Any) -> Any:
    if not isinstance(owner, View):
        return owner[index] if isinstance(index, int) else data(np.array(owner, np.int64).tobytes()).load(S64, index)
    if isinstance(index, tuple):
        return functools.reduce(_item, index, owner)
    (length, *shape), start = owner.shape, index
    stride = _bytes(owner, shape)
    if isinstance(index, slice):
        start = _number(0 if index.start is None else index.start)
        shape.insert(0, _number(length if index.stop is None else index.stop) - start)
    return View(owner.dtype, owner.pointer + stride * _number(start, S64), tuple(shape))


def _float_function(name: str) -> Callable[[Any], Value]:
    return lambda item: ops.intrinsic(name, _number(item, F64))


_BUILT_IN: dict[Any, Callable[..., Any]] = {
    min: lambda *items: functools.reduce(ops.minimum, _alike(items)),
    max: lambda *items: functools.reduce(ops.maximum, _alike(items)),
    abs: ops.absolute,
    len: lambda view: view.shape[0],
    int: lambda item: _number(item).to(S64),
    float: lambda item: _number(item, F64),
    bool: lambda item: _truth(item).to(S64),
    int.bit_count: ops.popcount,
    prefetch: lambda row: ops.prefetch(row.pointer),
    **{function: _float_function(function.__name__) for function in (np.ceil, np.floor, math.exp, math.log)},
}


class _Local:
    def __init__(self, first: Any) -> None:
        self._like, self._words = first, [Variable(word) for word in _words(first)]

    def get(self) -> Any:
        return _with_words(self._like, (word.get() for word in self._words))

    def set(self, item: Any) -> None:
        if _structure(item) != _structure(self._like):
            raise TypeError("a variable is given another kind of thing than it has held")
        for variable, word in zip(self._words, _words(item), strict=True):
            variable.set(_number(word, variable.type))


def _choose(condition: Value, chosen: Callable[[], Any], other: Callable[[], Any]) -> Any:
    with when(condition):
        first = _Local(_number(chosen()))
    with otherwise():
        second = _Local(_number(other()))
    pairs = zip(_words(like := first.get()), _words(second.get()), strict=True)
    return _with_words(like, (ops.select(condition, *_alike(pair)) for pair in pairs))


@functools.cache
def _definitions(module: Any) -> Mapping[str, ast.FunctionDef]:
    return {each.name: each for each in ast.parse(inspect.getsource(module)).body if isinstance(each, ast.FunctionDef)}


class Translation:
    """The functions of one unit. Each is written once for each structure of its arguments."""

    def __init__(self, unit: Unit) -> None:
        self._unit, self._known = unit, dict[Any, tuple[str, Any]]()
        unit.is_optimised = True

    def call(self, function: Any, arguments: Sequence[Any]) -> Any:
        node = _definitions(inspect.getmodule(function))[function.__name__]
        is_float = (getattr(parameter.annotation, "id", "") == "float" for parameter in node.args.args)
        given = tuple(_number(each, F64 if real else None) for each, real in zip(arguments, is_float, strict=True))
        words = [scratch(_WORD * _RESULT_WORDS), *_words(given)]
        key = function, _with_words(given, (word.type for word in words[1:]))
        if key not in self._known:
            out, *parameters = own = [Value(word.type, f"%a{number}") for number, word in enumerate(words)]
            with building(self._unit) as builder:
                body = _Function(self, function, out)
                body.define(node, _with_words(given, iter(parameters)))
            self._known[key] = name, _ = f"@{function.__name__}.{len(self._unit.definitions)}", body.result
            head = f"define internal void {name}({', '.join(map(str, own))}) nounwind"
            self._unit.definitions.append(f"{head} {{\n{builder.body()}\n}}")
        name, result = self._known[key]
        current().do(f"call void {name}({', '.join(map(str, words))})")
        return _with_words(result, (words[0].load(word.type, number) for number, word in enumerate(_words(result))))


class _Function:
    """`result` has the structure of what it returns, which goes to the words at `out`."""

    def __init__(self, translation: Translation, function: Any, out: Value) -> None:
        self._translation, self._function, self._out = translation, function, out
        self._locals: dict[str, _Local] = {}
        self._loops: list[tuple[Exit, Exit]] = []  # their ends, and those of their trips
        self.result: Any = None

    def define(self, node: ast.FunctionDef, arguments: Sequence[Any]) -> None:
        self._locals = {each.arg: _Local(item) for each, item in zip(node.args.args, arguments, strict=True)}
        self._run(node.body)
        leave()

    def _run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            try:
                self._statement(statement)
            except (TypeError, KeyError, AttributeError) as error:
                error.add_note(f"in {self._function.__name__}, line {statement.lineno}")
                raise

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value):
                self._value(value)
            case ast.Assign(targets, value):
                item = self._value(value)
                for target in targets:
                    self._assign(target, item)
            case ast.AugAssign(target, sign, value):
                self._assign(target, _binary(_OPERATORS[type(sign)], self._value(target), self._value(value)))
            case ast.If(test, body, others):
                with when(_truth(self._value(test))):
                    self._run(body)
                with otherwise():
                    self._run(others)
            case ast.While(test, body, []):
                with forever() as end:
                    end.leave_if(~_truth(self._value(test)))
                    self._trip(end, body)
            case ast.For(target, ast.Call(ast.Name("range"), bounds), body, []):
                self._count(target, list(map(self._value, bounds)), lambda index: index, body)
            case ast.For(target, items, body, []):
                view = self._value(items)
                self._count(target, [view.shape[0]], lambda index: _read(_item(view, index)), body)
            case ast.Break() | ast.Continue():
                self._loops[-1][isinstance(node, ast.Continue)].leave()
            case ast.Return(value):
                item = _number(self._value(value)) if value else None
                self.result = item if self.result is None else self.result
                for number, (word, like) in enumerate(zip(_words(item), _words(self.result), strict=True)):
                    self._out.store(_number(word, like.type), number)
                leave()
            case _:
                raise TypeError(f"cannot translate {ast.unparse(node)}")

    def _trip(self, end: Exit, body: Sequence[ast.stmt]) -> None:
        with region() as trip:
            self._loops.append((end, trip))
            self._run(body)
            self._loops.pop()

    def _count(self, target: ast.expr, bounds: list[Any], at: Callable[[Value], Any], body: list[ast.stmt]) -> None:
        """It counts downward only by a constant step."""
        start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
        counter = Variable(_number(start, S64))
        with forever() as end:
            index = counter.get()
            end.leave_if(index <= stop if isinstance(step, int) and step < 0 else index >= stop)
            counter.set(index + step)
            self._assign(target, at(index))
            self._trip(end, body)

    def _assign(self, target: ast.expr, item: Any) -> None:
        if isinstance(target, ast.Tuple):
            for part, each in zip(target.elts, item, strict=True):
                self._assign(part, each)
        elif isinstance(target, ast.Name) and target.id in self._locals:
            self._locals[target.id].set(_number(item))
        elif isinstance(target, ast.Name):
            self._locals[target.id] = _Local(_number(item))
        elif (place := self._place(target)).shape:
            ops.zero_bytes(place.pointer, _bytes(place, place.shape))
        elif place.dtype.names:
            ops.copy_bytes(place.pointer, item.pointer, place.dtype.itemsize)
        else:
            place.pointer.store(_number(item, _element_type(place.dtype)))

    def _place(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return _member(self._value(node.value), node.attr)
        assert isinstance(node, ast.Subscript)
        return _item(self._value(node.value), self._value(node.slice))

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self._locals:
                return self._locals[name].get()
            case ast.Name(name):
                return (self._function.__builtins__ | self._function.__globals__)[name]
            case ast.Attribute() | ast.Subscript():
                return _read(self._place(node))
            case ast.Tuple(parts):
                return tuple(map(self._value, parts))
            case ast.Slice(lower, upper, None):
                return slice(lower and self._value(lower), upper and self._value(upper))
            case ast.UnaryOp(ast.Not(), operand):
                return _binary(operator.eq, self._value(operand), 0)
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](self._value(operand))
            case ast.BinOp(left, sign, right):
                return _binary(_OPERATORS[type(sign)], self._value(left), self._value(right))
            case ast.BoolOp(sign, [first, *others]):
                item = self._value(first)
                rest = functools.partial(self._value, ast.BoolOp(sign, others) if others[1:] else others[0])
                return _choose(_truth(item) ^ isinstance(sign, ast.And), lambda: item, rest)
            case ast.IfExp(test, chosen, other):
                return _choose(_truth(self._value(test)), lambda: self._value(chosen), lambda: self._value(other))
            case ast.Compare(left, [ast.In() | ast.NotIn() as sign], [right]):
                item = _number(self._value(left))
                found = functools.reduce(
                    operator.or_, [_binary(operator.eq, item, each) for each in self._value(right)]
                )
                return found ^ isinstance(sign, ast.NotIn)
            case ast.Compare(left, signs, rights):
                items = list(map(self._value, [left, *rights]))
                tests = map(_binary, [_OPERATORS[type(sign)] for sign in signs], items, items[1:])
                return functools.reduce(functools.partial(_binary, operator.and_), tests)
            case ast.Call(callee, arguments, []):
                function, items = self._value(callee), list(map(self._value, arguments))
                return _BUILT_IN[function](*items) if function in _BUILT_IN else self._translation.call(function, items)
        raise TypeError(f"cannot translate {ast.unparse(node)}")
