import msgspec
import pytest

from tests.ptx.snippets import instructions, operands
from warpglass.ptx.syntax import Integer, Label, Special

ARRAYS = ".shared .u32 a[8]; .global .v2 .f32 g[4]; .global .texref t; .func f();"


def shape(node):
    """A tree as text, with each declared thing as its name."""
    if isinstance(node, Integer):
        return str(node.value)
    if hasattr(node, "name"):
        return f"Special({node.name})" if isinstance(node, Special) else node.name
    if isinstance(node, tuple):
        return f"[{' '.join(map(shape, node))}]"
    if isinstance(node, msgspec.Struct):
        parts = map(shape, msgspec.structs.astuple(node))
        return f"{type(node).__name__}({' '.join(parts)})"
    return repr(node)


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("%r1, 5", "%r1 5"),
        ("%tid.x, %laneid, %envreg31", "Special(%tid.x) Special(%laneid) Special(%envreg31)"),
        ("%ntid", "Vector([Special(%ntid.x) Special(%ntid.y) Special(%ntid.z) 0])"),
        ("p|q, _|q, _", "Pair(p q) Pair(Sink() q) Sink()"),
        ("{%r1, _}|p", "Pair(Vector([%r1 Sink()]) p)"),
        ("{ %r1 }, {%r2,0}, 1", "Vector([%r1]) Vector([%r2 0]) 1"),
        ("!p, -%r1", "Modified(p '!' '') Modified(%r1 '-' '')"),
        ("%r1.b0, -%r2.h10, %r3.b7654", "Modified(%r1 '' 'b0') Modified(%r2 '-' 'h10') Modified(%r3 '' 'b7654')"),
        ("%r1+4, %r1 - 2*4", "Displaced(%r1 4) Displaced(%r1 -8)"),
        ("[%rd1], [ %rd1 + 16 ], [%rd1+-4]", "Address(%rd1 0 []) Address(%rd1 16 []) Address(%rd1 -4 [])"),
        ("[%rd1+010], [%rd1-4+1], [64]", "Address(%rd1 8 []) Address(%rd1 -3 []) Address(None 64 [])"),
        ("[a+4], [g].unified", "Address(a 4 []) Address(g 0 [])"),
        ("[t, {%r1, %r2}]", "Address(t 0 [Vector([%r1 %r2])])"),
        ("[%rd1+8, %rd2, {%r1}], 3", "Address(%rd1 8 [%rd2 Vector([%r1])]) 3"),
        ("a, a+8, f", "Symbol(a 0 False) Symbol(a 8 False) Symbol(f 0 False)"),
        ("a[3], g[1+1], generic(a)+4", "Symbol(a 12 False) Symbol(g 16 False) Symbol(a 4 True)"),
    ],
)
def test_operands(text, tree):
    assert shape(operands(f"mov.b32 {text};", ARRAYS)) == f"[{tree}]"


def test_an_element_is_an_address_to_a_load():
    assert shape(operands("ld.shared.u32 %r1, a[3];", ARRAYS)) == "[%r1 Address(a 12 [])]"


@pytest.mark.parametrize(("load", "base"), [("ld.shared::cta.u32", "mov.u64"), ("ld.u32", "cvta.shared.u64")])
def test_register_as_an_index(load, base):
    add, widen, start, scale, access = instructions(f"{load} %r1, a[%r2 + 3];", ARRAYS)
    assert [add.opcode, widen.opcode, start.opcode, scale.opcode] == ["add.u32", "cvt.u64.u32", base, "mad.lo.u64"]
    assert shape(add.operands[1:]) == "[%r2 3]"
    assert widen.operands[1] is add.operands[0]
    assert scale.operands == (access.operands[1].base, widen.operands[0], Integer(4), start.operands[0])


def test_guards():
    plain, positive, negative, spaced = instructions("ret; @p ret; @!p ret; @ ! p\nbra L; L:")
    assert (plain.guard, positive.guard.name, positive.guard_negated) == (None, "p", False)
    assert (negative.guard, negative.guard_negated) == (spaced.guard, spaced.guard_negated) == (positive.guard, True)


def test_special_register_as_a_guard():
    move, guarded = instructions("@%is_explicit_cluster ret;")
    assert (move.opcode, move.operands) == ("mov.pred", (guarded.guard, Special("%is_explicit_cluster")))


def test_layout_of_statements():
    body = instructions(
        "mov.u32%r1,1;add.u32 %r1,/* ; */%r1,2; // sub.u32 %r1;\n"
        "/* one\ntwo */ ld.global\n  .L2::128B.v2.u32{%r1,\n%r2},[%rd1];\n"
        'L:frobnicate.fast::very; .pragma "a//b"; ret ;'
    )
    assert [(each.opcode, len(each.operands), each.line) for each in body] == [
        ("mov.u32", 2, 5),
        ("add.u32", 3, 5),
        ("ld.global.L2::128B.v2.u32", 2, 7),
        ("frobnicate.fast::very", 0, 10),
        ("ret", 0, 10),
    ]


def test_vector_registers():
    whole, picked = instructions(".reg .v4 .f32 v<2>; ld.v4.f32 v1, [%rd1]; op v1.x, v1.g, v1.b, v1.w;")
    assert whole.operands[0].items == picked.operands
    assert [(item.name, item.type) for item in picked.operands] == [(f"v1.{axis}", "f32") for axis in "xyzw"]


def test_shadowing():
    body = instructions(
        "op %r1; { op %r1; .reg .f32 %r<2>; op %r1; op %r2; } op %r1; op %r2; .reg .b32 %clock; op %clock;"
    )
    outer, before, inner, beyond, after, second, clock = (each.operands[0] for each in body)
    assert outer is before is after
    assert (outer.type, inner.type, clock.type) == ("b32", "f32", "b32")
    assert beyond is second


def test_huge_range_is_free():
    assert operands(".reg .b16 h<2000000000>; op h1999999999;")[0].name == "h1999999999"


def test_labels_in_nested_and_sibling_scopes():
    body = instructions("L: bra L; { bra L; L: bra END; } { L: bra L; } { bra L; } END:")
    assert all(isinstance(each.operands[0], Label) for each in body)
    assert [each.operands[0].position for each in body] == [0, 2, 5, 3, 0]


def test_later_label_hides_a_name_of_the_module():
    assert operands("bra k; k:")[0].position == 1


def test_branch_targets():
    (_, table) = operands("A: ret; N0: ret; T: .branchtargets N<2>, A; brx.idx %r1, T; N1:")
    assert [label.position for label in table.items] == [1, 3, 0]


def test_calls():
    direct, listed, typed = instructions(
        """T: .calltargets f, k;
        P: .callprototype (.param .b32 _) _ (.param .b8 _[12], .reg .b32 _) .noreturn;
        .param .b32 out; call.uni (out), f, (1, %r1); call %rd1, (), T; call (out), %rd1, (2), P;""",
        ARRAYS,
    )
    assert shape(direct.operands) == "[Group([Symbol(out 0 False)]) Symbol(f 0 False) Group([1 %r1])]"
    assert shape(listed.operands) == "[%rd1 Group([]) Group([Symbol(f 0 False) Symbol(k 0 False)])]"
    prototype = typed.operands[3].target
    assert (prototype.body, prototype.returns[0].size, prototype.params[0].size) == (None, 4, 12)
    assert len(prototype.params) == 2
