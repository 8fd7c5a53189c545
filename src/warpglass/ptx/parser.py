"""PTX text to a `Module`: its statements, and the bodies of its functions. Opcodes are not judged here."""

from __future__ import annotations

import re
from collections.abc import Iterator

from warpglass.files.text import normalize
from warpglass.ptx import constants, debug, limits
from warpglass.ptx.declarations import LINKAGES, SPACES, Declarations
from warpglass.ptx.lexer import NAME, Kind, Lexer, quote
from warpglass.ptx.operands import LateName, OperandCache, OperandReader, undeclared
from warpglass.ptx.options import options_of
from warpglass.ptx.scopes import Scope, Target
from warpglass.ptx.syntax import (
    Function,
    Group,
    Instruction,
    Label,
    Module,
    Operand,
    Register,
    SourceLine,
    Symbol,
    Variable,
)
from warpglass.ptx.text import check_size

_VERSION = re.compile(r"(\d{1,4})\.(\d{1,4})")
_ARCHITECTURE = re.compile(r"(?:sm|compute)_(\d{2,4}[a-z]?)")
_TARGET_OPTIONS = ("debug", "texmode_unified", "texmode_independent")
_ALIAS = re.compile(rf"\.alias\s++({NAME})\s*+,\s*+({NAME})\s*+;", re.ASCII)

_MODIFIER = r"\.\w++(?:::\w++(?::\d++)?)*+"
_OPCODE = re.compile(rf"[A-Za-z]\w*+(?:\s*+{_MODIFIER})*+", re.ASCII)
_ORDINARY = re.compile(rf"\s*+((?:@(!?)({NAME})\s++)?([a-z]\w*+(?:{_MODIFIER})*+)(?![$%])([^;:]*+));", re.ASCII)
_OUTSIDE_BRACES = re.compile(r"(?:^|,)([^,{]*+(?:\{[^}]*+[^,]*+)?)")


def parse(text: str, name: str) -> Module:
    """Raises `LoadError` as "name:line: cause; mend" for anything that is not PTX."""
    check_size(len(text), name)
    return _ModuleReader(normalize(text), name).read()


class _ModuleReader:
    def __init__(self, text: str, name: str) -> None:
        self._text = text
        self.lexer = Lexer(debug.one_loc_for_inline_asm(text), name)
        self.declarations = Declarations(self.lexer)
        self.sources = debug.SourceMap(self.lexer.text)
        self._scope = Scope()
        self._variables: list[Variable] = []
        self._functions: dict[str, Function] = {}
        # `.alias` may come after the calls that use it, so these are read ahead.
        self._aliases: dict[str, str] = dict(_ALIAS.findall(self.lexer.text))
        self._alias_targets: list[tuple[str, int]] = []

    def read(self) -> Module:
        lexer = self.lexer
        version = self._version()
        target, is_debug = self._target()
        while lexer.kind != Kind.END:
            self._statement()
        self.declarations.link()
        self._check_aliases()
        variables = {variable.name: variable for variable in self._variables}
        options = options_of(self._text) | ({"opt-level": "0"} if is_debug else {})
        return Module(lexer.name, self._text, version, target, self._functions, variables, options)

    def _version(self) -> tuple[int, int]:
        lexer = self.lexer
        if not lexer.accept(".version"):
            mend = "PTX begins with .version and .target, and CUDA C++ belongs in a .cu file"
            raise lexer.error(f"expected .version, found {lexer.rest_of_line()}", mend, lexer.start)
        match = _VERSION.fullmatch(lexer.token)
        if match is None:
            raise lexer.unexpected("a version such as 8.0")
        lexer.take()
        version = int(match[1]), int(match[2])
        if version > limits.NEWEST_VERSION:
            newest = ".".join(map(str, limits.NEWEST_VERSION))
            mend = f"compile with an older CUDA toolkit, or write '.version {newest}' if it uses nothing newer"
            raise lexer.error(f"PTX {match[0]} is newer than {newest}, the newest that Warpglass reads", mend)
        return version

    def _target(self) -> tuple[str, bool]:
        lexer = self.lexer
        if not lexer.accept(".target"):
            raise lexer.unexpected(".target", "add a line such as '.target sm_80' after .version")
        words = lexer.separated(lambda: lexer.expect_kind(Kind.NAME, "a target such as sm_80"))
        match = _ARCHITECTURE.fullmatch(" ".join(word for word in words if word not in _TARGET_OPTIONS))
        if match is None:
            raise lexer.error(f"{quote(', '.join(words))} is not a target", "name one architecture, such as sm_80")
        return f"sm_{match[1]}", "debug" in words

    def _statement(self) -> None:
        lexer = self.lexer
        if lexer.accept(".address_size"):
            if (bits := constants.count(lexer, "64")) != 64:
                mend = "compile for 64-bit addresses (nvcc -m64), which gives '.address_size 64'"
                raise lexer.error(f"'.address_size {bits}' is not supported", mend)
        elif lexer.accept(".section") or lexer.accept(".nv_intermediate_source_section"):
            debug.skip_section(lexer)
        elif lexer.accept(".alias"):
            self._alias()
        elif loc := self.sources.read_loc(lexer.text, lexer.start):
            lexer.seek(loc[1])
        elif not (lexer.accept(";") or debug.skip_annotation(lexer)):
            self._declaration()

    def _declaration(self) -> None:
        lexer = self.lexer
        linkage = lexer.take() if lexer.token in LINKAGES else ""
        if lexer.token in (".entry", ".func"):
            self._function()
        elif lexer.token in (".version", ".target"):
            raise lexer.error(f"a second {lexer.token}", "keep each module in a file of its own", lexer.start)
        elif lexer.token != ".reg" and (lexer.token in SPACES or lexer.token == ".align"):
            self.declarations.statement(self._scope, self._variables, linkage == ".extern")
        else:
            raise lexer.unexpected("a kernel, a function or a variable", "correct it, or check the braces before it")

    def _function(self) -> None:
        lexer = self.lexer
        name, scope = self.heading()
        function = self._functions[name]
        if lexer.token != "{":
            # A prototype's `;` is optional before the next declaration.
            if not (lexer.accept(";") or lexer.token in (*LINKAGES, *SPACES, ".entry", ".func")):
                raise lexer.unexpected(f"'{{' or ';' after the heading of {quote(name)}")
        elif function.body is not None or name in self._aliases:
            raise lexer.error(f"{quote(name)} is defined twice", "rename or remove one of them", lexer.start)
        else:
            function.body = []  # so that a prototype inside the body leaves the parameters alone
            _BodyReader(self, function, scope).read()

    def heading(self) -> tuple[str, Scope]:
        """From `.entry` or `.func` up to the body. Returns the name, and the scope of the parameters."""
        lexer, declarations = self.lexer, self.declarations
        line, is_entry = lexer.line_at(lexer.start), lexer.take() == ".entry"
        scope = Scope(self._scope)
        declarations.skip_attributes()
        returns = [] if is_entry else declarations.parameters(scope)
        name = lexer.expect_kind(Kind.NAME, "the function's name")
        function = self._function_named(name, line)
        params = declarations.parameters(scope)
        directives = declarations.directives()
        if function.body is None:
            function.line, function.is_entry, function.params, function.returns = line, is_entry, params, returns
            function.directives |= directives
        return name, scope

    def _function_named(self, name: str, line: int) -> Function:
        own_name = self._aliases.get(name, name)
        function = self._functions.get(own_name) or Function(own_name, line)
        for key in (own_name, name):
            if self._scope.names.setdefault(key, function) is not function:
                raise self.declarations.already_declared(key)
            self._functions[key] = function
        return function

    def _alias(self) -> None:
        lexer = self.lexer
        position = lexer.start
        name = lexer.expect_kind(Kind.NAME, "the name of an alias")
        lexer.expect(",")
        self._alias_targets.append((lexer.expect_kind(Kind.NAME, "a function"), position))
        lexer.end_statement()
        self._function_named(name, lexer.line_at(position))

    def _check_aliases(self) -> None:
        for name, position in self._alias_targets:
            if name not in self._functions or self._functions[name].body is None:
                cause = f".alias stands for {quote(name)}, which has no body in this module"
                raise self.lexer.error(cause, "define that function, or correct the name", position)


class _BodyReader:
    """Reads one `{ ... }` into a function."""

    def __init__(self, module: _ModuleReader, function: Function, scope: Scope) -> None:
        self._module, self._function = module, function
        self._lexer, self._declarations = module.lexer, module.declarations
        self._open = [OperandCache(scope)]  # one for each open scope
        self._body: list[Instruction] = []
        self._branch_targets = 0  # those named as `name<count>`
        self._source: SourceLine | None = None
        self._late_operands: list[tuple[Instruction, list[Operand | LateName], Scope]] = []
        self._late_tables: list[tuple[str, list[tuple[LateName, int | None]], Scope]] = []

    @property
    def _scope(self) -> Scope:
        return self._open[-1].scope

    def read(self) -> None:
        self._lexer.expect("{")
        while self._open:
            self._ordinary_statements()
            self._statement()
        self._resolve_labels()
        self._function.body = self._body

    def _ordinary_statements(self) -> None:
        """Takes `.loc` and instructions with cached operands, a match for each, up to the first of anything else.

        This is nearly all of a compiler's output. It reports nothing: `_statement` takes over where it stops.
        """
        lexer, cache, append = self._lexer, self._open[-1], self._body.append
        text, position, operand = lexer.text, lexer.start, cache.__getitem__
        while True:
            match = _ORDINARY.match(text, position)
            if match is None:
                loc = self._module.sources.read_loc(text, position)
                if loc is None:
                    break
                self._source, position = loc
                continue
            _, negated, predicate, opcode, rest = match.groups()
            pieces = _OUTSIDE_BRACES.findall(rest) if "{" in rest else rest.split(",")
            try:
                operands = tuple(map(operand, pieces)) if rest else ()
                guard = cache[predicate] if predicate else None
            except KeyError:
                break
            if guard is not None and not isinstance(guard, Register):
                break
            append(Instruction(opcode, operands, lexer.line_at(match.start(1)), self._source, guard, negated == "!"))
            position = match.end()
        if position != lexer.start:
            lexer.seek(position)

    def _statement(self) -> None:
        lexer = self._lexer
        if lexer.accept("{"):
            if len(self._open) >= limits.SCOPE_DEPTH:
                raise lexer.error(f"'{{' is nested more than {limits.SCOPE_DEPTH} deep", "flatten the scopes")
            self._open.append(OperandCache(Scope(self._scope)))
        elif lexer.accept("}"):
            self._open.pop()
        elif lexer.kind == Kind.DIRECTIVE:
            self._directive()
        elif lexer.kind == Kind.NAME and lexer.peek() == ":":
            self._label()
        elif lexer.kind == Kind.END:
            raise lexer.unexpected(f"the '}}' that closes {quote(self._function.name)}")
        elif not lexer.accept(";"):
            self._instruction()

    def _directive(self) -> None:
        lexer = self._lexer
        linkage = lexer.take() if lexer.token in LINKAGES else ""
        if lexer.token in SPACES or lexer.token == ".align":
            self._declarations.statement(self._scope, self._function.variables, linkage == ".extern")
            self._open[-1].clear()
        elif lexer.token == ".func":
            self._module.heading()
            if not lexer.accept(";"):
                raise lexer.error("a function is defined inside another", self._unclosed_mend())
        elif lexer.accept(".target"):
            lexer.separated(lambda: lexer.expect_kind(Kind.NAME, "a target"))
        elif lexer.accept(".loc_intermediate"):
            for wanted in ("a file number", "a line", "a column"):
                constants.count(lexer, wanted)
        elif lexer.token == ".loc":
            raise lexer.unexpected("'.loc file line column' with three numbers")
        elif not debug.skip_annotation(lexer):
            raise lexer.unexpected("an instruction or a declaration", self._unclosed_mend())

    def _unclosed_mend(self) -> str:
        return f"correct it, or add the '}}' that closes {quote(self._function.name)}"

    def _instruction(self) -> None:
        lexer = self._lexer
        reader = OperandReader(lexer, self._scope, self._declarations.element_bytes)
        instruction = Instruction("", (), lexer.line_at(lexer.start), self._source)
        if lexer.accept("@"):
            instruction.guard_negated = lexer.accept("!")
            instruction.guard = reader.guard()
        opcode = _OPCODE.match(lexer.text, lexer.start)
        if opcode is None:
            raise lexer.unexpected("an instruction")
        lexer.seek(opcode.end())
        instruction.opcode = "".join(opcode[0].split())
        self._late_operands.append((instruction, reader.operands(instruction.opcode), self._scope))
        self._body += [Instruction(*step, instruction.line, self._source) for step in reader.preparation]
        self._body.append(instruction)

    def _label(self) -> None:
        lexer, scope = self._lexer, self._scope
        name = lexer.take()
        if name in scope.labels:
            raise self._declarations.already_declared(name)
        lexer.expect(":")
        target: Target = Label(name, len(self._body))
        if lexer.accept(".callprototype"):
            target = Symbol(self._prototype(name))
            lexer.end_statement()
        elif lexer.accept(".calltargets"):
            target = Group(tuple(lexer.separated(self._call_target)))
            lexer.end_statement()
        elif lexer.accept(".branchtargets"):
            target = Group(())
            self._late_tables.append((name, lexer.separated(self._branch_target), scope))
            lexer.end_statement()
        scope.labels[name] = target

    def _prototype(self, name: str) -> Function:
        lexer, declarations = self._lexer, self._declarations
        prototype = Function(name, lexer.line_at(lexer.start), returns=declarations.parameters(Scope()))
        lexer.expect_kind(Kind.NAME, "'_'")
        prototype.params = declarations.parameters(Scope())
        prototype.directives = declarations.directives()
        return prototype

    def _call_target(self) -> Symbol:
        function = self._scope.find(self._lexer.token)
        if not isinstance(function, Function):
            raise self._lexer.unexpected("a function", "declare it before the .calltargets")
        self._lexer.take()
        return Symbol(function)

    def _branch_target(self) -> tuple[LateName, int | None]:
        """`name`, or `name<count>`."""
        lexer = self._lexer
        position = lexer.start
        name = LateName(lexer.expect_kind(Kind.NAME, "a label"), position)
        if not lexer.accept("<"):
            return name, None
        count = constants.count(lexer, "a count")
        lexer.expect(">")
        self._branch_targets += count
        if self._branch_targets > limits.BRANCH_TARGETS:
            raise lexer.error(f"a function has more than {limits.BRANCH_TARGETS} branch targets", "split it")
        return name, count

    def _resolve_labels(self) -> None:
        for name, entries, scope in self._late_tables:
            scope.labels[name] = Group(tuple(self._table(entries, scope)))
        for instruction, operands, scope in self._late_operands:
            instruction.operands = tuple(
                [self._resolve(operand, scope) if isinstance(operand, LateName) else operand for operand in operands]
            )

    def _table(self, entries: list[tuple[LateName, int | None]], scope: Scope) -> Iterator[Label]:
        for entry, count in entries:
            for name in [entry.name] if count is None else (f"{entry.name}{index}" for index in range(count)):
                label = scope.find_label(name)
                if not isinstance(label, Label):
                    cause = f"{quote(name)} in .branchtargets is not a label"
                    raise self._lexer.error(cause, "add the label, or correct the name", entry.position)
                yield label

    def _resolve(self, late: LateName, scope: Scope) -> Operand:
        operand = scope.find_label(late.name) or late.otherwise
        if operand is None:
            raise undeclared(self._lexer, late.name, late.position)
        return operand
