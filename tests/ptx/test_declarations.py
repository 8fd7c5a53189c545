import struct

import pytest

from tests.ptx.snippets import instructions, module, variable
from warpglass.ptx.parser import parse
from warpglass.ptx.syntax import Register, Relocation, Symbol


def test_header():
    parsed = parse("// by hand\n.version 9.5 .target texmode_unified, sm_100a, debug .address_size 64", "m.ptx")
    assert (parsed.name, parsed.version, parsed.target, parsed.functions) == ("m.ptx", (9, 5), "sm_100a", {})


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        (".global .u16 x;", ("global", "u16", 2, 2, False, False)),
        (".visible .const .align 16 .b8 x[3][2*4];", ("const", "b8", 24, 16, True, False)),
        (".weak .global.v4.f32 y, x[2];", ("global", "f32", 32, 16, True, False)),
        (".extern .shared .align 128 .b8 x[];", ("shared", "b8", 0, 128, True, True)),
        (".common .global .attribute(.managed) .b128 x;", ("global", "b128", 16, 16, False, False)),
        (".global .attribute(.unified(19, 95)) .f64 x;", ("global", "f64", 8, 8, False, False)),
        (".global .samplerref x = {filter_mode = nearest, width = 4};", ("global", "samplerref", 8, 8, False, False)),
        (".tex .u64 x;", ("global", "texref", 8, 8, False, False)),
        (".global .s16 x[][2] = {{1, 2}, {3, 4}, {5}};", ("global", "s16", 12, 2, True, False)),
    ],
)
def test_layout(text, layout):
    x = variable(text)
    assert (x.space, x.type, x.size, x.align, x.is_array, x.is_extern) == layout
    assert x.line == 4


@pytest.mark.parametrize(
    ("text", "initial"),
    [
        (".s32 x = -2", struct.pack("<i", -2)),
        (".u8 x[8] = {1, 255, -1, 010, 0x10, 2+3, 300}", bytes([1, 255, 255, 8, 16, 5, 44])),
        (".v2 .u16 x[2] = {{1, 2}, {3, 4}}", struct.pack("<4H", 1, 2, 3, 4)),
        (".f32 x[] = {.1, 0f7FC00001, 1e300, 2}", struct.pack("<fIff", 0.1, 0x7FC00001, float("inf"), 2)),
        (".f64 x[] = {-1.5, 0d0000000000000001}", struct.pack("<dQ", -1.5, 1)),
        (".f16 x[] = {1.0, 0x4000}", struct.pack("<2e", 1, 2)),
        (".b32 x = 1.5", struct.pack("<f", 1.5)),
        (".u8 x[] = {0xFF(1000 + 546), 0xFF00(131187)}", bytes([0x0A, 0x00])),
        # These two differ from the manual: they are the bytes in the cubin that ptxas makes.
        (".u8 x[3][2] = {{1}, {3}}", bytes([1, 3])),
        (".f64 x = 0f3F800000", struct.pack("<Q", 0x3F800000)),
    ],
)
def test_initial_bytes(text, initial):
    assert variable(f".global {text};").initial == initial


def test_long_table():
    values = [index * 7 % 256 for index in range(10_000)]
    assert variable(f".const .b8 x[] = {{{', '.join(map(str, values))}}};").initial == bytes(values)


def test_addresses_in_initializers():
    parsed = module("""
        .global .u64 x[] = {7, y, generic(y) + 8, f, x - 4};
        .global .u8 packed[] = {1, 0xFF(y), 0xFF0000(generic(y) + 4)};
        .const .u32 y[4];
        .func f() { ret; }""")
    x, packed, y = parsed.variables.values()
    assert (x.size, x.initial) == (40, b"\7" + bytes(39))
    assert x.relocations == (
        Relocation(8, 8, y),
        Relocation(16, 8, y, 8, generic=True),
        Relocation(24, 8, parsed.functions["f"]),
        Relocation(32, 8, x, -4),
    )
    assert packed.relocations == (Relocation(1, 1, y), Relocation(2, 1, y, 4, generic=True, shift=2))


def test_extern_and_definition_are_one_variable():
    parsed = module(".extern .global .u8 x[]; .entry k() { mov.u64 _, x; } .visible .global .u8 x[2] = {1, 2};")
    x = parsed.variables["x"]
    assert parsed.functions["k"].body[0].operands[1] == Symbol(x)
    assert (x.is_extern, x.size, x.initial) == (False, 2, b"\1\2")


def test_kernel_heading():
    kernel = module("""
        .visible .entry k(.param .u64 .ptr.global.align 1 a, .param .align 64 .b8 map[128], .param .f32 s)
        .maxntid 128, 1, 1 .minnctapersm 2 .pragma "nounroll"; .explicitcluster .reqnctapercluster 2, 1
        .language "cuda c++", 0x7 .minperctamemory 2048; { ret; }""").functions["k"]
    assert (kernel.is_entry, kernel.line) == (True, 5)
    assert [(p.name, p.space, p.size, p.align) for p in kernel.params] == [
        ("a", "param", 8, 8),
        ("map", "param", 128, 64),
        ("s", "param", 4, 4),
    ]
    assert kernel.directives == {
        "maxntid": (128, 1, 1),
        "minnctapersm": (2,),
        "explicitcluster": (),
        "reqnctapercluster": (2, 1),
        "minperctamemory": (2048,),
    }


def test_declaration_and_definition_are_one_function():
    functions = module("""
        .func (.reg .b32 old) f(.reg .v2 .b32 older);
        .entry k { .reg .v2 .b32 v; .reg .b32 r; call (r), f, (v); }
        .func (.reg .b32 out) f(.reg .v2 .b32 in) { mov.b32 out, in.y; }
        .func (.reg .b32 new) f(.reg .v2 .b32 newer);
        .extern .func g() .noreturn;""").functions
    f, g = functions["f"], functions["g"]
    _, callee, arguments = functions["k"].body[0].operands
    assert callee == Symbol(f)
    assert [item.name for item in arguments.items] == ["v.x", "v.y"]
    assert all(isinstance(param, Register) for param in f.params)
    assert f.body[0].operands == (f.returns[0], f.params[1])
    assert (g.body, g.directives) == (None, {"noreturn": ()})


def test_alias_after_its_use():
    functions = module(".func other(); .entry k() { call other; } .func real() { ret; } .alias other, real;").functions
    assert functions["other"] is functions["real"]
    assert functions["k"].body[0].operands == (Symbol(functions["real"]),)


def test_prototype_inside_a_body():
    (call,) = instructions(".extern .func g(.param .b32 a); call g, (%r1);")
    assert [param.name for param in call.operands[0].target.params] == ["a"]


def test_variables_of_a_body():
    kernel = module(".entry k() { .local .b8 a[4]; { .param .b32 a; .shared .u32 s<9>; st.shared.u32 [s7], 0; } }")
    assert [(v.name, v.space) for v in kernel.functions["k"].variables] == [
        ("a", "local"),
        ("a", "param"),
        ("s7", "shared"),
    ]
    assert kernel.variables == {}
