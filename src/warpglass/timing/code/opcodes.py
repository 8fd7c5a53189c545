"""What each SASS opcode does, as far as time goes. One that is not listed counts as a simple integer instruction."""

from __future__ import annotations

import math
import re
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from warpglass.isa.machine import LANES, WARPGROUP_WARPS
from warpglass.timing.native.roles import Role
from warpglass.toolchain.sass import Sass

BANKS = 2

_REGISTER = re.compile(r"(?<!U)R(\d+)")
_PREDICATE = re.compile(r"!?U?P[T\d]")


class Pipe(IntEnum):
    NONE = 0
    FP32 = 1
    ALU = 2
    IMAD = 3
    FP16 = 4
    FP64 = 5
    SFU = 6
    TENSOR = 7
    UNIFORM = 8
    MIO = 9  # the queue to shared memory
    LG = 10  # the queue to global and local memory


class Kind(IntEnum):
    ARITHMETIC = 0
    MEMORY = 1
    SHUFFLE = 2
    BULK = 3
    BARRIER = 4
    ARRIVE = 5
    WAIT = 6
    CLUSTER_ARRIVE = 7
    CLUSTER_WAIT = 8
    COPY_COMMIT = 9
    BULK_COMMIT = 10
    DEPBAR = 11  # waits until a scoreboard has few enough operations
    GMMA = 12
    FENCE = 13
    TCGEN05 = 14
    TENSOR_MEMORY = 15
    CONSTANT = 16
    RETRY = 17  # the branch of a loop that stands for one atomic


class Opcode(NamedTuple):
    """`role` and `space` are those of the PTX instructions that it can stand for."""

    kind: Kind = Kind.ARITHMETIC
    pipe: Pipe = Pipe.ALU
    role: Role = Role.NONE
    space: str = ""


class Product(NamedTuple):
    """One warp's part of a Tensor Core instruction."""

    type: str
    multiply_adds: int
    shared_bytes: int


def _memory(role: Role, space: str) -> Opcode:
    return Opcode(Kind.MEMORY, Pipe.MIO if space == "shared" else Pipe.LG, role, space)


_FAMILIES = {
    "FADD FMUL FFMA FADD32I FMUL32I FFMA32I FADD2 FMUL2 FFMA2 FSWZADD": Opcode(pipe=Pipe.FP32),
    "IMAD IMUL IDP IMAD32I": Opcode(pipe=Pipe.IMAD),
    "HADD2 HMUL2 HFMA2 HSET2 HSETP2 HADD2_32I HMUL2_32I HFMA2_32I": Opcode(pipe=Pipe.FP16),
    "DADD DMUL DFMA DSETP DMNMX": Opcode(pipe=Pipe.FP64),
    "MUFU F2F F2I I2F I2I FRND POPC FLO BREV FCHK": Opcode(pipe=Pipe.SFU),
    "HMMA IMMA DMMA BMMA QMMA OMMA": Opcode(pipe=Pipe.TENSOR),
    "BRA BRX JMP JMX CALL RET EXIT BSSY BSYNC BREAK BMOV NOP WARPSYNC YIELD NANOSLEEP ERRBAR CGAERRBAR CCTL WARPGROUP "
    "LDC LDCU ENDCOLLECTIVE BPT USETMAXREG VIADD": Opcode(pipe=Pipe.NONE),
    "S2R S2UR": Opcode(pipe=Pipe.MIO),
    "SHFL MATCH REDUX MOVM": Opcode(Kind.SHUFFLE, Pipe.MIO),
    "LDG LDGMC": _memory(Role.LOAD, "global"),
    "STG": _memory(Role.STORE, "global"),
    "ATOMG REDG": _memory(Role.ATOMIC, "global"),
    "LDS LDSM": _memory(Role.LOAD, "shared"),
    "STS STSM": _memory(Role.STORE, "shared"),
    "ATOMS": _memory(Role.ATOMIC, "shared"),
    "LDL": _memory(Role.LOAD, "local"),
    "STL": _memory(Role.STORE, "local"),
    "LD": _memory(Role.LOAD, ""),
    "ST": _memory(Role.STORE, ""),
    "ATOM RED": _memory(Role.ATOMIC, ""),
    "LDGSTS": _memory(Role.COPY, ""),
    "UTMALDG UTMASTG UTMAREDG UBLKCP UBLKRED STAS REDAS": Opcode(Kind.BULK, Pipe.MIO, Role.BULK),
    "BAR": Opcode(Kind.BARRIER, Pipe.NONE, Role.BARRIER),
    "SYNCS USYNCS ARRIVES ATOMS.ARRIVE UTCBAR": Opcode(Kind.ARRIVE, Pipe.MIO, Role.ARRIVE),
    "SYNCS.PHASECHK USYNCS.PHASECHK": Opcode(Kind.WAIT, Pipe.MIO, Role.WAIT),
    "UCGABAR_ARV": Opcode(Kind.CLUSTER_ARRIVE, Pipe.NONE),
    "UCGABAR_WAIT": Opcode(Kind.CLUSTER_WAIT, Pipe.NONE),
    "LDGDEPBAR": Opcode(Kind.COPY_COMMIT, Pipe.NONE),
    "UTMACMDFLUSH": Opcode(Kind.BULK_COMMIT, Pipe.NONE),
    "DEPBAR WARPGROUP.DEPBAR": Opcode(Kind.DEPBAR, Pipe.NONE),
    "HGMMA IGMMA QGMMA BGMMA": Opcode(Kind.GMMA, Pipe.NONE),
    "UTCHMMA UTCQMMA UTCOMMA UTCIMMA UTCCP UTCSHIFT": Opcode(Kind.TCGEN05, Pipe.NONE, Role.PRODUCT),
    "LDTM STTM": Opcode(Kind.TENSOR_MEMORY, Pipe.NONE),
    "ACQBULK PREEXIT": Opcode(pipe=Pipe.NONE, role=Role.GRID),
    "MEMBAR": Opcode(Kind.FENCE, Pipe.NONE),
}
_OPCODES = {name: opcode for names, opcode in _FAMILIES.items() for name in names.split()}
_ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
_FLOPS = {"FADD": 1, "FMUL": 1, "FFMA": 2, "FADD2": 2, "FMUL2": 2, "FFMA2": 4, "DADD": 1, "DMUL": 1, "DFMA": 2}
_FLOPS |= {"HADD2": 2, "HMUL2": 2, "HFMA2": 4}
_PRODUCT_TYPES = {"H": "fp16", "I": "int8", "B": "int8", "D": "fp64", "Q": "fp8", "O": "fp4"}
_GMMA_ROW_BYTES = 32
_INDEXED_CONSTANT = re.compile(r"c\[0x[1-9a-f]\w*\]\[R\d")


def opcode_of(sass: Sass) -> Opcode:
    if sass.mnemonic == "LDC" and _INDEXED_CONSTANT.search(sass.operands):
        return Opcode(Kind.CONSTANT, Pipe.NONE, Role.CONSTANT)
    return _named(sass.opcode)


@cache
def _named(opcode: str) -> Opcode:
    parts, unknown = opcode.split("."), Opcode(pipe=Pipe.UNIFORM) if opcode.startswith("U") else Opcode()
    return _OPCODES.get(".".join(parts[:2])) or _OPCODES.get(parts[0], unknown)


def access_bytes(sass: Sass) -> int:
    """Of one lane."""
    parts = sass.opcode.split(".")
    if parts[0] in ("LDSM", "STSM"):
        return 4 * (int(parts[-1]) if parts[-1] in ("2", "4") else 1)
    return next((_ACCESS_BYTES[part] for part in parts if part in _ACCESS_BYTES), 4)


def tensor_memory_bytes(sass: Sass) -> int:
    """Of a whole warp. The usual shape, a word for each lane, has no name."""
    shape, repeats = re.search(r"\.(\d+)dp(\d+)bit", sass.opcode), re.search(r"\.x(\d+)", sass.opcode)
    return max(int(shape[1]) * int(shape[2]) // 8 if shape else 0, 4 * LANES) * int(repeats[1] if repeats else 1)


def flops_of(sass: Sass) -> int:
    """Of one lane. ptxas also uses the FP16 pipe to move constants."""
    is_move = sass.operands.count("RZ") >= 2 or sass.opcode == "HADD2.F32"
    return 0 if is_move else _FLOPS.get(sass.mnemonic.removesuffix("32I").removesuffix("_"), 0)


def product_of(sass: Sass) -> Product:
    """A sparse product counts the multiplications that it makes."""
    kind = "tf32" if "TF32" in sass.opcode else _PRODUCT_TYPES[sass.opcode[0]]
    shape = re.search(r"\.(\d+)x(\d+)x(\d+)|\.(16|8)(8)(\d+)", sass.opcode)
    m, n, k = (int(size) for size in shape.groups() if size) if shape else (16, 8, 16)
    sparsity = 2 if ".SP" in sass.opcode else 1
    count = math.prod((m, n, k)) // sparsity // (8 if sass.opcode[0] == "B" else 1)
    if "GMMA" not in sass.mnemonic:
        return Product(kind, count, 0)
    a_in_shared = bool(re.match(r"\w+, gdesc", sass.operands))
    rows = n * sparsity + m * a_in_shared
    return Product(kind, count // WARPGROUP_WARPS, rows * _GMMA_ROW_BYTES // WARPGROUP_WARPS)


def passes_of(sass: Sass) -> int:
    """The lanes' worth of work that one warp's instruction gives its pipe."""
    is_double = sass.opcode.startswith(("IMAD.WIDE", "IMAD.HI", "FFMA2", "FADD2", "FMUL2"))
    return LANES * (1 + is_double)


def _sources(sass: Sass) -> list[str]:
    """The first operand is a result, and predicates take no place."""
    return [operand for operand in sass.operands.split(", ")[1:] if not _PREDICATE.fullmatch(operand)]


def bank_reads(sass: Sass, kept: dict[tuple[int, int], int]) -> list[int]:
    """`kept` is the reuse cache, which this updates: a register for each place of an operand, in each bank."""
    registers: set[int] = set()
    for place, operand in enumerate(_sources(sass)):
        if found := _REGISTER.search(operand):
            register = int(found[1])
            if kept.pop((place, register % BANKS), None) != register:
                is_wide = sass.opcode[0] == "D" or (place == 2 and ".WIDE" in sass.opcode)
                registers.update(range(register, register + 1 + is_wide))
            if ".reuse" in operand:
                kept[place, register % BANKS] = register
    return [sum(register % BANKS == bank for register in registers) for bank in range(BANKS)]
