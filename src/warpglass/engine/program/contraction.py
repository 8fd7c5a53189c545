"""Rewrites floating-point arithmetic wherever ptxas's optimiser changes its results. docs/numerics.md has the rules."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from warpglass.engine.program.allocation import Lives
from warpglass.engine.program.blocks import BasicBlock, Body
from warpglass.engine.program.ops import Item, Op, Uniform
from warpglass.hardware.targets import Target
from warpglass.isa.contracted import SCALES
from warpglass.isa.float_operands import is_pair
from warpglass.isa.registry import Form, Unit, decode
from warpglass.isa.signature import Role
from warpglass.ptx.syntax import TYPE_BITS, Register

_FOLDED_FUNCTIONS: dict[str, Callable[..., np.floating]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "ex2": np.exp2,
    "lg2": np.log2,
}
_SMALLEST = float(np.finfo(np.float32).smallest_normal)

_STATEFUL = (Unit.MEMORY, Unit.TMA, Unit.TENSOR, Unit.CONTROL)
_COLLECTIVE = ("shfl", "vote", "match", "redux", "elect")
_SIGN = 1 << 31
_ONES = {"f32": 0x3F80_0000, "f64": 0x3FF << 52, "f16": 0x3C00, "bf16": 0x3F80, "f16x2": 0x3C00_3C00}
_MINUS_ONES = {"f32": 0xBF80_0000, "f64": 0xBFF << 52, "f16": 0xBC00, "bf16": 0xBF80, "f16x2": 0xBC00_BC00}


def _number(bits: int) -> np.float64:
    return np.float64(np.uint32(bits & 0xFFFF_FFFF).view(np.float32))


def _bits(value: np.floating) -> int:
    return int(np.float32(value).view(np.uint32))


def _is_ordinary(value: np.floating) -> bool:
    return bool(value == 0 or _SMALLEST <= abs(np.float32(value)) < np.inf)


def _reciprocal(divisor: int) -> int | None:
    """What an approximate division multiplies by. Near the ends of the range it scales its operands first."""
    return _bits(1 / _number(divisor)) if _SMALLEST <= abs(_number(divisor)) <= 1 / _SMALLEST else None


def _folded(form: Form, operands: Sequence[int | None]) -> int | None:
    """ptxas computes f32 operations on constants itself, so even the approximate ones are correctly rounded.

    Nothing where an operand is unknown, or where subnormals, infinities or NaN are in play.
    """
    known, name = [bits for bits in operands if bits is not None], form.mnemonic
    if len(known) < len(operands):
        return None
    if form.opcode in ("cvt.rn.f32.s32", "cvt.rn.f32.u32"):
        return _bits(np.uint32(known[0]).astype(np.int32 if "s32" in form else np.uint32).astype(np.float32))
    if name not in _FOLDED_FUNCTIONS or form.get("type") != "f32" or form.get("rnd") not in ("", "rn") or "sat" in form:
        return None
    if name == "div" and not form.get("rnd"):
        if (factor := _reciprocal(known[1])) is None:
            return None
        name, known = "mul", [known[0], factor]
    with np.errstate(all="ignore"):
        numbers = [_number(bits) for bits in known]
        value = _FOLDED_FUNCTIONS[name](*numbers)
        return _bits(value) if all(map(_is_ordinary, [*numbers, value])) else None


@dataclass(eq=False, slots=True)
class Node:
    """An op's result; or, with no op, a value that comes from an operand or from several paths."""

    op: Op | None = None
    sources: list[Term] = field(default_factory=list)  # the operands in order, then any that a guard brings in
    is_guarded: bool = False
    type: str = ""  # as `_float_type` gives it
    is_constant: bool = False
    bits: int | None = None  # of a constant, where they are known
    is_in_bank: bool = False  # a constant or a parameter, which an instruction reads with no register
    part: int | None = None  # which piece of its source a mov has unpacked
    users: list[Node] = field(default_factory=list)  # once for each use, in reverse order
    escapes: bool = False  # into a join with other values
    is_only_negated: bool = True
    region: int = -1  # ptxas's basic block


class Term(NamedTuple):
    node: Node
    is_negated: bool = False


def _float_type(op: Op) -> str:
    """Of an operation whose operands all have one floating-point type; else nothing."""
    if op.form.definition.family not in ("float_arithmetic", "approximate") or op.form.get("half"):
        return ""
    return op.form.get("type") or "f32x2" * ("f32x2" in op.form)


def _is_pure(op: Op) -> bool:
    return op.form.unit not in _STATEFUL and op.mnemonic not in _COLLECTIVE and "cc" not in op.form


def _is_needed(node: Node) -> bool:
    op = node.op
    if node.users or node.escapes or op is None:
        return bool(node.users or node.escapes)
    return not _is_pure(op) and (op.mnemonic != "ld" or bool(op.form.polls))


def _branches(node: Node) -> bool:
    """Whether ptxas makes a branch or a call of an op, which ends a basic block. Guarded arithmetic is a selection."""
    op = node.op
    if op is None or op.mnemonic == "bra":
        return False
    name, form = op.mnemonic, op.form
    if name in ("div", "rem", "rcp", "sqrt", "rsqrt"):
        is_exact = bool(form.get("rnd")) or not _float_type(op)
        return (is_exact and form.type != "u32") or (form.type == "f64" and "ftz" not in form)
    is_fence = name == "membar" or (name == "fence" and "proxy" not in form.opcode)
    return is_fence or name in ("call", "setmaxnreg") or (node.is_guarded and not _is_pure(op))


class Dataflow:
    """A function's values and their uses as ptxas sees them: through copies and negations, and without dead code."""

    def __init__(self, body: Body) -> None:
        self.nodes: list[Node] = []  # those that are needed, in order
        lives = Lives(body)
        writers = Counter(register for block in body.blocks for op in block.ops for register in op.writes())
        self._steady = {register for register, count in writers.items() if count == 1}.difference(lives.unset)
        self._fixed: dict[Register, Term] = {}
        self._varying: dict[Register, Term] = {}
        successors = {block: list(dict.fromkeys(block.successors)) for block in body.blocks}
        entries = Counter([body.blocks[0], *(successor for found in successors.values() for successor in found)])
        inherited: dict[BasicBlock, dict[Register, Term]] = {}
        nodes: dict[BasicBlock, list[Node]] = {}
        for block in body.blocks:
            self._varying, self._made = inherited.pop(block, {}), nodes.setdefault(block, [])
            for op in block.all_ops:
                self._add(op)
            for successor in successors[block]:
                live = {r: self._varying[r] for r in lives.entering(successor) if r in self._varying}
                if entries[successor] == 1:
                    inherited[successor] = live
                for term in live.values() if entries[successor] > 1 else ():
                    term.node.escapes = True
                    term.node.is_only_negated &= term.is_negated
        for block in reversed(body.blocks):
            nodes[block] = [node for node in reversed(nodes[block]) if self._use_sources(node)][::-1]
        continued: dict[BasicBlock, int] = {}
        for block in body.blocks:
            region = continued.get(block, len(self.nodes))
            for node in nodes[block]:
                node.region = region
                self.nodes.append(node)
                region = len(self.nodes) if _branches(node) else region
            if len(successors[block]) == 1 and entries[successors[block][0]] == 1:
                continued[successors[block][0]] = region

    def is_steady(self, item: Item) -> bool:
        """Whether an operand keeps its value for as long as any result that was computed from it can be read."""
        return type(item) is not Register or item in self._steady

    @staticmethod
    def _use_sources(node: Node) -> bool:
        if not _is_needed(node):
            return False
        for source in node.sources:
            source.node.users.append(node)
            source.node.is_only_negated &= source.is_negated
        return True

    def _read(self, item: Item) -> Term:
        if type(item) is Register:
            values = self._fixed if item in self._steady else self._varying
            return values.get(item) or values.setdefault(item, Term(Node()))
        if type(item) is Uniform and item.kind == "constant":
            return Term(Node(is_constant=True, bits=item.value, is_in_bank=True))
        return Term(Node(is_constant=type(item) is not Uniform, is_in_bank=True))

    def _add(self, op: Op) -> None:
        guard = self._read(op.guard).node if op.guard else None
        if guard and guard.bits is not None:
            if bool(guard.bits) == op.instruction.guard_negated:
                return
            guard = None
        operands = zip(op.items, op.parameters, strict=True)
        node = Node(op, [self._read(item) for item, p in operands if p.role is not Role.WRITE], guard is not None)
        node.type = _float_type(op)
        written = [item for item, p in zip(op.items, op.parameters, strict=True) if p.is_written]
        results = [Term(node)] * len(written)
        if guard:
            node.sources += [Term(guard), *(self._read(item) for item in written if item)]
        elif op.mnemonic == "ld" and op.form.space.startswith(("param", "const")):
            node.is_in_bank = node.sources[0].node.is_constant
        elif written and _is_pure(op) and not op.decorations:
            results = self._simplified(node, op, len(written)) or results
        if node.part is None:
            self._made.append(node)
        for item, result in zip(written, results, strict=True):
            if type(item) is Register:
                (self._fixed if item in self._steady else self._varying)[item] = result

    def _simplified(self, node: Node, op: Op, count: int) -> list[Term] | None:
        sources = node.sources
        if op.mnemonic == "mov" and len(sources) == count:
            return sources
        node.is_constant = bool(sources) and op.mnemonic != "tanh" and all(s.node.is_constant for s in sources)
        passes_bank = op.mnemonic in ("mov", "neg", "abs") and len(sources) == 1 and sources[0].node.is_in_bank
        node.is_in_bank = node.is_constant or passes_bank
        if node.is_constant:
            node.bits = _folded(op.form, [None if s.is_negated else s.node.bits for s in sources])
        if op.mnemonic == "mov":
            return self._unpacked(node, count) if count > 1 else _repacked(sources)
        same = None if node.is_in_bank else _same_but_for_sign(op, sources)
        return [same] if same else None

    def _unpacked(self, node: Node, count: int) -> list[Term]:
        ((whole, is_negated),) = node.sources
        is_pack = whole.op and whole.op.mnemonic == "mov" and not whole.is_guarded and whole.part is None
        if is_pack and len(whole.sources) == count and not is_negated:
            return whole.sources
        parts = [replace(node, part=part, users=[]) for part in range(count)]
        self._made += parts
        return [Term(part) for part in parts]


def _repacked(parts: list[Term]) -> list[Term] | None:
    whole = parts[0].node.sources
    if all(node.part == n and node.sources == whole and not is_negated for n, (node, is_negated) in enumerate(parts)):
        unpack = parts[0].node.op
        return whole if unpack and unpack.parameters[0].count == len(parts) else None
    return None


def _same_but_for_sign(op: Op, sources: list[Term]) -> Term | None:
    """The product that an op only passes on or negates."""
    type, name = "f32" if op.form.opcode == "xor.b32" else _float_type(op), op.mnemonic
    if not type or "sat" in op.form:
        return None
    for position, (node, is_negated) in enumerate(sources):
        producer, other = node.op, sources[position - 1].node.bits
        if not producer or node.type != type or ("ftz" in op.form and "ftz" not in producer.form):
            continue
        scales = name == "mul" or (name == "div" and position == 0 and not op.form.get("rnd"))
        is_square = producer.mnemonic == "mul" and producer.items[1] is producer.items[2] and not node.is_guarded
        if (scales and other == _ONES.get(type, -1)) or (name == "abs" and is_square and not is_negated):
            return Term(node, is_negated)
        negates = name == "neg" and type != "bf16x2" and (type == "f32" or "ftz" not in op.form)
        if negates or (name == "xor" and other == _SIGN) or (scales and other == _MINUS_ONES.get(type, -1)):
            return Term(node, not is_negated)
    return None


def optimise(body: Body, target: Target, options: Mapping[str, str], is_recursive: bool) -> None:
    ops = (op for block in body.blocks for op in block.ops)
    has_work = any(_is_unrounded(op, "mul") or op.form.definition.family == "approximate" for op in ops)
    if has_work and options.get("opt-level") != "0":
        _Optimiser(body, target, is_recursive).rewrite(fuses=options.get("fmad") != "false")


def _is_unrounded(op: Op, *mnemonics: str) -> bool:
    return op.mnemonic in mnemonics and bool(_float_type(op)) and not op.form.get("rnd")


def _is_product(node: Node) -> bool:
    """An approximate division ends in a multiplication, and so does a reciprocal that keeps subnormals."""
    op = node.op
    if not op or node.is_guarded or node.is_constant or "sat" in op.form:
        return False
    is_bare = op.form.opcode in ("mul.f32", "mul.ftz.f32", "div.approx.ftz.f32")
    if is_bare and any(source.node.bits in (_ONES["f32"], _MINUS_ONES["f32"]) for source in node.sources):
        return False
    return _is_unrounded(op, "mul", "div") or op.form.opcode == "rcp.approx.f32"


def _is_unbound(product: Node) -> bool:
    """`neg.ftz` absorbs a product that nothing else uses, and then fuses into any sum whatever its other uses."""
    return product.is_only_negated and product.type == "f32" and product.op is not None and "ftz" in product.op.form


def _uses(product: Node) -> int:
    return 1 if _is_unbound(product) else len(product.users)


def _flags(op: Op, *names: str) -> str:
    return "".join(f".{name}" for name in names if name in op.form)


class _Optimiser:
    """Every op stays, even one whose result is no longer read, so that an observer sees each instruction.

    In a recursive function a call keeps only the registers that the PTX needs after it, so no factor may cross one.
    """

    def __init__(self, body: Body, target: Target, is_recursive: bool) -> None:
        self._body, self._flow, self._target, self._is_recursive = body, Dataflow(body), target, is_recursive
        self._before: dict[Op, list[Op]] = defaultdict(list)
        self._split: dict[Node, list[Item]] = {}  # the factors of each product that another op has taken in
        self._addends: dict[Node, Node] = {}  # of each sum that has been fused

    def rewrite(self, fuses: bool) -> None:
        for node in self._flow.nodes:
            if node.op and node.op.form.definition.family == "approximate" and node.type == "f32":
                self._simplify(node, node.op)
        if fuses:
            self._contract()
            for node in self._flow.nodes:
                is_plain = node.op and node.op.mnemonic == "mul" and node.op.form.get("rnd") in ("", "rn")
                if node.op and is_plain and node.type == "f32" and node not in self._split:
                    self._merge_scale(node, node.op)
        for block in self._body.blocks:
            block.ops = [each for op in block.ops for each in (*self._before.get(op, ()), op)]

    def _become(self, op: Op, opcode: str, *items: Item) -> Op:
        op.form, op.named = decode(opcode, self._target)[0], None
        op.items, op.parameters = list(items), [p for p in op.form.parameters for _ in range(p.count)]
        return op

    def _insert(self, following: Op, opcode: str, *items: Item) -> None:
        self._before[following].append(self._become(Op(following.form, following.instruction, None), opcode, *items))

    def _kept(self, op: Op, index: int) -> Item:
        """An operand of `op`, for a later op to read."""
        item, type = op.items[index], op.parameters[index].type
        if self._flow.is_steady(item):
            return item
        copy = Register("factor", type)
        self._insert(op, f"mov.b{TYPE_BITS[type]}", copy, item)
        return copy

    def _may_move(self, node: Node, user: Node) -> bool:
        return node.region == user.region or not self._is_recursive

    def _simplify(self, node: Node, op: Op) -> None:
        last, is_negated = node.sources[len(op.items) - 2]
        factor = _reciprocal(last.bits) if op.mnemonic == "div" and last.bits and not is_negated else None
        is_reciprocal = last.op and last.op.form.opcode == "rcp.approx.ftz.f32" and not (last.is_guarded or is_negated)
        if node.bits is not None:
            self._become(op, "mov.b32", op.items[0], Uniform("constant", node.bits, 32))
        elif factor is not None:
            self._become(op, f"mul{_flags(op, 'ftz')}.f32", *op.items[:2], Uniform("constant", factor, 32))
            node.sources[1] = Term(Node(is_constant=True, bits=factor, is_in_bank=True))
        elif last.op and is_reciprocal and self._may_move(last, node):
            if op.form.opcode == "rcp.approx.ftz.f32":
                self._become(op, "mov.b32", op.items[0], self._kept(last.op, 1))
            elif op.form.opcode == "div.approx.ftz.f32":
                self._become(op, "mul.ftz.f32", *op.items[:2], self._kept(last.op, 1))

    def _suits(self, product: Node, op: Op, user: Node) -> bool:
        """Across basic blocks a product moves only if that holds no more registers, as a factor is in the bank."""
        if not user.op or not (user in self._addends or _is_unrounded(user.op, "add", "sub")):
            return False
        if (user.type, "ftz" in user.op.form) != (product.type, "ftz" in op.form) or self._addends.get(user) is product:
            return False
        places = [place for place, source in enumerate(user.sources) if source.node is product]
        factors = product.sources[: 2 if op.mnemonic == "mul" else op.form.opcode == "div.approx.ftz.f32"]
        is_near = product.region == user.region or any(factor.node.is_in_bank for factor in factors)
        return places in ([0], [1]) and (is_near or _is_unbound(product)) and self._may_move(product, user)

    def _is_fusible(self, node: Node, user: Node) -> bool:
        """Only while every use of a product can still take it in."""
        if not node.op or not _is_product(node):
            return False
        if _is_unbound(node):
            return self._suits(node, node.op, user)
        return not node.escapes and all(self._suits(node, node.op, each) for each in node.users)

    def _contract(self) -> None:
        """Each sum takes the product with fewer uses, or else the first. Scalar products with one use go beforehand."""
        sums = [(node, node.op) for node in self._flow.nodes if node.op and _is_unrounded(node.op, "add", "sub")]
        for is_first_pass in (True, False):
            for node, op in sums:
                terms = [] if node in self._addends else [source.node for source in node.sources[:2]]
                if is_first_pass:
                    terms = [term for term in terms if _uses(term) == 1 and not is_pair(node.type)]
                fusible = [term for term in terms if self._is_fusible(term, node)]
                if product := min(fusible, key=_uses, default=None):
                    self._fuse(product, node, op)

    def _factors(self, product: Node) -> list[Item]:
        op = product.op
        assert op
        if product not in self._split and op.mnemonic == "mul":
            self._split[product] = [self._kept(op, 1), self._kept(op, 2)]
        elif product not in self._split:
            self._split[product] = [Register("factor", "f32"), Register("factor", "f32")]
            self._insert(op, op.form.opcode.replace(".", ".*.", 1), *self._split[product], *op.items[1:])
        return self._split[product]

    def _fuse(self, product: Node, user: Node, op: Op) -> None:
        place, is_subtracted = int(user.sources[1].node is product), [False, op.mnemonic == "sub"]
        signs = "+-"[is_subtracted[place] != user.sources[place].is_negated] + "+-"[is_subtracted[1 - place]]
        opcode = f"fma.rn{f'.{signs}' * (signs != '++')}{_flags(op, 'ftz', 'sat')}.{user.type}"
        self._become(op, opcode, op.items[0], *self._factors(product), op.items[2 - place])
        self._addends[user] = user.sources[1 - place].node

    def _merge_scale(self, node: Node, op: Op) -> None:
        """A multiplication can also scale by a small power of two, and then rounds once."""
        for (inner, is_negated), (other, _) in (node.sources[:2], node.sources[1::-1]):
            scale = SCALES.get(float(_number(other.bits or 0)))
            is_free = _is_product(inner) and inner.type == "f32" and inner.users == [node]
            if scale and is_free and not (inner.escapes or is_negated) and self._may_move(inner, node):
                self._become(op, f"mul.{scale}{_flags(op, 'ftz', 'sat')}.f32", op.items[0], *self._factors(inner))
                return
