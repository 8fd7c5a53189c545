"""cuBLASLt: its descriptors, and its matmul with scales and epilogues.

A descriptor is a set of numbered attributes. There is one algorithm, which needs no workspace.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from warpglass.cuda.abi import Int, Long, Pointer, Size, UnsupportedCall
from warpglass.cuda.math.cublas import Blas, Cublas, demand
from warpglass.cuda.math.operands import BF16, E2M1, E4M3, E8M0, F32, I32, U8, Operand, data_type, kept_scalar, vector
from warpglass.cuda.math.products import FP8, Multiplier, transposed
from warpglass.cuda.math.routines import Library, Routine
from warpglass.engine.native.state import round_up
from warpglass.runtime import pointers

_RELU, _BIAS, _DRELU, _BGRAD, _GELU, _DGELU, _AUX, _BGRADA, _BGRADB = (2 << bit for bit in range(9))
_ON_HOST, _ON_DEVICE, _VECTORS, _BETA_ZERO, _BETA_ON_HOST = range(5)
_SCALAR, _VEC16, _VEC32, _OUTER, _VEC128, _BLOCK128 = range(6)
_SCALE_PAIRS = {*((mode, mode) for mode in range(_BLOCK128)), (_VEC128, _BLOCK128), (_BLOCK128, _VEC128)}
_ROW_ORDER = 1
_PROMOTION_DEPTH = 128
_RESULT_BYTES = 96  # of cublasLtMatmulHeuristicResult_t
_ANY_FP8_LAYOUT = range(100, 120)  # the capabilities that do not need A transposed and B not
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@dataclass(eq=False)
class Descriptor:
    """`FIELDS` has each attribute's name in the order of their numbers, with its bytes and default unless 4 and 0."""

    FIELDS: ClassVar[str]
    values: dict[str, int] = field(default_factory=dict)

    bad_handle = Blas.INVALID_VALUE

    @classmethod
    def layout(cls) -> list[tuple[str, int, int]]:
        words = (word.split(":") for word in cls.FIELDS.split())
        return [(name, int(rest[0]) if rest else 4, int(rest[1]) if rest[1:] else 0) for name, *rest in words]

    def __post_init__(self) -> None:
        self.values = {name: default for name, _, default in self.layout()} | self.values

    def __getattr__(self, name: str) -> int:
        return self.values[name]

    def snapshot(self) -> Self:
        """The program may change it while the work that uses it waits."""
        return type(self)(self.values)

    @classmethod
    def attribute(cls, number: int, size: int) -> tuple[str, int]:
        """Its name and its bytes."""
        name, wanted, _ = cls.layout()[number] if 0 <= number < len(cls.layout()) else ("_", 0, 0)
        demand(name != "_", f"there is no attribute {number}")
        demand(size in (wanted, 0), f"attribute {number} has {wanted} bytes, not {size}")
        return name, wanted


class MatrixLayout(Descriptor):
    FIELDS = "type order rows:8 columns:8 pitch:8 batch:4:1 stride:8 plane_offset:8 is_indirect"


class MatmulDesc(Descriptor):
    FIELDS = """
        compute scale_type pointer_mode transa transb transc fill_mode:4:2 epilogue:4:1 bias:8 _ bias_stride:8 aux:8
        aux_pitch:8 aux_stride:8 alpha_stride:8 sm_count _ a_scale:8 b_scale:8 c_scale:8 d_scale:8 d_amax:8
        aux_type:4:-1 aux_scale:8 aux_amax:8 is_fast:1 bias_type:4:-1 _ _ _ _ a_scale_mode b_scale_mode c_scale_mode
        d_scale_mode aux_scale_mode d_out_scale:8 d_out_scale_mode emulation:8
    """


class MatrixTransformDesc(Descriptor):
    FIELDS = "scale_type pointer_mode transa transb"


class MatmulPreference(Descriptor):
    FIELDS = "search workspace:8 _ reductions:4:7 _ a:4:256 b:4:256 c:4:256 d:4:256 waves _ _ implementations:8:-1"


def _export(kind: type[Descriptor], **first: Any) -> None:
    """`first` has the C type of each attribute that one is made with."""

    def create(self: Cublas, out: int, *values: int) -> None:
        self.give(out, kind(dict(zip(first, values, strict=True))))

    def initialize(self: Cublas, address: int, size: int, *values: int) -> None:
        self.handles.place(address, kind(dict(zip(first, values, strict=True))))

    def destroy(self: Cublas, handle: Pointer) -> None:
        if isinstance(self.handles.find(handle), kind):
            self.handles.drop(handle, kind)

    def set_attribute(self: Cublas, handle: Pointer, number: Int, source: Pointer, size: Size) -> None:
        name, _ = kind.attribute(number, size or -1)
        self.get(handle, kind).values[name] = int.from_bytes(pointers.read_bytes(source, size), "little", signed=True)

    def get_attribute(self: Cublas, handle: Pointer, number: Int, out: Pointer, size: Size, out_size: Pointer) -> None:
        name, wanted = kind.attribute(number, size)
        pointers.write(out, self.get(handle, kind).values[name].to_bytes(wanted, "little", signed=True)[:size])
        pointers.write_wanted((out_size, wanted))

    prefix = f"cublasLt{kind.__name__}"
    Cublas.export(f"{prefix}Create", create, [Pointer, *first.values()])
    Cublas.export(f"{prefix}Init_internal", initialize, [Pointer, Size, *first.values()])
    Cublas.export(f"{prefix}Destroy", destroy)
    Cublas.export(f"{prefix}SetAttribute", set_attribute)
    Cublas.export(f"{prefix}GetAttribute", get_attribute)


_export(MatrixLayout, type=Int, rows=Size, columns=Size, pitch=Long)
_export(MatmulDesc, compute=Int, scale_type=Int)
_export(MatrixTransformDesc, scale_type=Int)
_export(MatmulPreference)


def _matrix(name: str, address: int, layout: MatrixLayout) -> Operand:
    """Of FP4, its bytes."""
    if layout.order > _ROW_ORDER or layout.plane_offset:
        raise UnsupportedCall("a tiled or planar layout of cuBLASLt", "use CUBLASLT_ORDER_COL or CUBLASLT_ORDER_ROW")
    dtype, inner = data_type(layout.type), layout.columns if layout.order else layout.rows
    demand(layout.pitch >= inner, f"the leading dimension of {name} is {layout.pitch}, and must be at least {inner}")
    if dtype == E2M1:
        shape, steps = (layout.batch, layout.rows // 2, layout.columns), (layout.stride // 2, 1, layout.pitch // 2)
        return Operand(name, address, U8, shape, steps, bool(layout.is_indirect))
    steps = (layout.stride, layout.pitch, 1) if layout.order else (layout.stride, 1, layout.pitch)
    return Operand(name, address, dtype, (layout.batch, layout.rows, layout.columns), steps, bool(layout.is_indirect))


def _shape(layout: MatrixLayout, operation: int) -> tuple[int, int]:
    return (layout.columns, layout.rows) if operation else (layout.rows, layout.columns)


def _unpacked(pairs: np.ndarray) -> np.ndarray:
    high, low = np.divmod(pairs.astype(np.uint8), 16)
    return np.asarray(np.stack([low, high], axis=2).reshape(len(pairs), -1, pairs.shape[2]).view(E2M1).astype(F32))


def _scale_places(mode: int, outer: int, k: int) -> tuple[np.dtype[Any], int, np.ndarray]:
    """The scales' type and count, and which of them belongs to each element of an `outer` by `k` matrix."""
    row, step = np.arange(outer)[:, None], np.arange(k)[None]
    if mode in (_VEC16, _VEC32):  # tiles of 128 rows by 4 scales, whose rows are woven in groups of 32
        block, across = step // (16 * mode), -(-k // (64 * mode))
        places = (row // 128 * across + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
        return E4M3 if mode == _VEC16 else E8M0, round_up(outer, 128) * across * 4, places
    if mode == _VEC128:
        places = step // 128 * outer + row
    elif mode == _BLOCK128:
        places = row // 128 * round_up(-(-k // 128), 4) + step // 128
    else:
        places = row if mode == _OUTER else np.zeros((1, 1), int)
    return F32, int(places.max(initial=0)) + 1, places


class _Matmul:
    """D = d_scale * epilogue(alpha * a_scale * b_scale * A B + beta * c_scale * C). Making one checks it."""

    def __init__(self, library: Library, description: MatmulDesc, layouts: tuple[int, ...]) -> None:
        self._gpu, self._given = library.gpu, description.snapshot()
        self._layouts = a, b, c, d = [library.get(each, MatrixLayout).snapshot() for each in layouts]
        given, (m, k), (depth, n) = self._given, _shape(a, self._given.transa), _shape(b, self._given.transb)
        self._m, self._n, self._k = m, n, k
        demand(k == depth and _shape(c, 0) == _shape(d, 0) == (m, n), "the matrices' shapes do not agree")
        demand(a.batch == b.batch == c.batch == d.batch, "the matrices' batch counts differ")
        self._types = types = [data_type(each.type) for each in self._layouts]
        if given.transc or given.c_scale_mode or given.d_scale_mode or given.d_out_scale or types[3] == E2M1:
            raise UnsupportedCall("cublasLtMatmul with a transposed C or a block-scaled result", "take a 16-bit result")
        self._multiply = Multiplier.of(self._gpu, given.compute, types[0], types[1], types[3])
        self._is_narrow = types[0] in (*FP8, E2M1)
        self._check()
        self._inputs: dict[str, Operand] = {}
        self._outputs: dict[str, Operand] = {}
        self._places: dict[str, np.ndarray] = {}

    def _check(self) -> None:
        """The manual's rules, with the statuses that cuBLASLt 13.1 gives on an H100."""
        given, (a, b, c, d), types, is_narrow = self._given, self._layouts, self._types, self._is_narrow
        modes, capability = (given.a_scale_mode, given.b_scale_mode), self._gpu.spec.capability
        invalid = {
            "C and D must have one order": c.order != d.order,
            "only narrow types take scales": not is_narrow and (given.a_scale or given.b_scale),
            "only an FP8 result has a scale or an amax": types[3] not in FP8 and (given.d_scale or given.d_amax),
            "A and B both have one scale, or neither has": (modes[0] == _SCALAR) != (modes[1] == _SCALAR),
            "scales for 16 elements are FP4's, which takes no others": (_VEC16 in modes) != (types[0] == E2M1),
            "these scales give no FP8 result": types[3] in FP8 and max(modes) >= _OUTER,
            "the bias must have D's type": types[0] == types[3] and given.bias_type not in (-1, d.type),
        }
        is_tn = bool(given.transa) != bool(a.order) and bool(given.transb) == bool(b.order)
        is_integer = self._multiply.scalar == I32
        is_free = types[0] in FP8 and capability in _ANY_FP8_LAYOUT
        alignment = math.gcd(*(each.pitch * kind.itemsize for each, kind in zip(self._layouts, types, strict=True)))
        unsupported = {
            "narrow types need A transposed, and B not": (is_narrow or is_integer) and not (is_tn or is_free),
            "a leading dimension is not aligned": alignment % (16 if is_narrow else 4 if is_integer else 1),
            "this epilogue needs D in column-major order": given.epilogue & ~(1 | _RELU | _GELU) and d.order,
            "a result of integers has no epilogue": given.epilogue > 1 and types[3] == I32,
            "A's bias gradient needs it plain": given.epilogue & _BGRADA and given.transa,
            "B's bias gradient needs it transposed": given.epilogue & _BGRADB and not given.transb,
            "C has D's type, or 16 bits for FP8": types[2].itemsize != 2 if types[3] in FP8 else types[2] != types[3],
            "narrow types take a bias of 16 bits": is_narrow and given.bias_type == 0,
            "these scales do not go together": modes not in _SCALE_PAIRS,
            "scales for 32 elements need Blackwell": _VEC32 in modes and capability < _ANY_FP8_LAYOUT.start,
            "scales for 128 elements rule out fast accumulation": _VEC128 in modes and given.is_fast,
            "scales for 128 elements come in fours": any(
                mode == _VEC128 and outer % 4 for mode, outer in zip(modes, (self._m, self._n), strict=True)
            ),
        }
        for status, rules in ((Blas.INVALID_VALUE, invalid), (Blas.NOT_SUPPORTED, unsupported)):
            for rule, is_broken in rules.items():
                demand(not is_broken, rule, status=status)

    def routine(self, alpha: int, beta: int, addresses: tuple[int, ...]) -> Routine:
        given, inputs = self._given, self._inputs
        a, b, c, d = map(_matrix, "ABCD", addresses, self._layouts)
        inputs |= {"A": a, "B": b, "C": c}
        self._outputs["D"] = d
        self._add_scalars(alpha, beta)
        self._add_epilogue(d)
        adds = inputs["beta"].kept is None or bool(inputs["beta"].get().any())
        layout = bool(given.transa) != bool(self._layouts[0].order), bool(given.transb) != bool(self._layouts[1].order)
        work = replace(
            self._multiply.work(a, b, d, self._k, layout, adds),
            block_scaled=given.a_scale_mode not in (_SCALAR, _OUTER),
        )
        operands = list(inputs.values()), list(self._outputs.values())
        return Routine("cublasLtMatmul", self._gpu.memory, *operands, self._compute, work, {c: inputs["beta"]})

    def _vector(self, name: str, address: int, dtype: np.dtype[Any], count: int = 1, stride: int = 0) -> Operand:
        demand(address, f"{name} is null")
        return vector(name, address, dtype, count, self._layouts[3].batch if stride else 1, stride)

    def _add_scalars(self, alpha: int, beta: int) -> None:
        given, inputs = self._given, self._inputs
        dtype, mode = data_type(given.scale_type), given.pointer_mode
        demand(alpha and (beta or mode == _BETA_ZERO), "alpha or beta is null")
        count = self._m if mode >= _VECTORS else 1
        if mode == _ON_HOST:
            inputs["alpha"] = kept_scalar("alpha", dtype, alpha)
        else:
            inputs["alpha"] = self._vector("alpha", alpha, dtype, count, given.alpha_stride)
        if mode in (_ON_DEVICE, _VECTORS):
            inputs["beta"] = self._vector("beta", beta, dtype, count)
        else:
            inputs["beta"] = kept_scalar("beta", dtype, beta * (mode != _BETA_ZERO))
        for name, outer in {"a_scale": self._m, "b_scale": self._n, "c_scale": 1, "d_scale": 1, "aux_scale": 1}.items():
            if address := getattr(given, name):
                demand(0 <= (form := getattr(given, f"{name}_mode")) <= _BLOCK128, f"{name}'s mode is unknown")
                kind, count, self._places[name] = _scale_places(form, outer, self._k)
                inputs[name] = self._vector(name, address, kind, count, count * bool(form))
        for name in ("d_amax", "aux_amax"):
            if address := getattr(given, name):
                self._outputs[name] = self._vector(name, address, F32)

    def _add_epilogue(self, d: Operand) -> None:
        given, epilogue = self._given, self._given.epilogue
        usual = d.dtype if not self._is_narrow or d.dtype.itemsize == 2 else self._types[2]
        usual = BF16 if self._is_narrow and usual == F32 else F32 if usual.kind == "i" else usual
        if epilogue & (_BIAS | _BGRAD | _BGRADA | _BGRADB):
            dtype = usual if given.bias_type < 0 else data_type(given.bias_type)
            count = self._n if epilogue & _BGRADB else self._m
            bias = self._vector("bias", given.bias, dtype, count, given.bias_stride)
            (self._inputs if epilogue & _BIAS else self._outputs)["bias"] = bias
        if epilogue & _AUX:
            demand(given.aux and given.aux_pitch >= self._m, "the auxiliary matrix is null, or its pitch is too small")
            dtype = d.dtype if given.aux_type < 0 else data_type(given.aux_type)
            aux = Operand("aux", given.aux, dtype, d.shape, (given.aux_stride, 1, given.aux_pitch))
            if epilogue & (_RELU | _DRELU):  # a bit for each element
                demand(given.aux_pitch % 128 == 0, "the mask's leading dimension must be a multiple of 128")
                shape = d.shape[0], -(-self._m // 8), self._n
                aux = Operand("aux", given.aux, U8, shape, (given.aux_stride // 8, 1, given.aux_pitch // 8))
            (self._inputs if epilogue & (_DRELU | _DGELU) else self._outputs)["aux"] = aux

    def _product(self, a: np.ndarray, b: np.ndarray, left: np.ndarray, right: np.ndarray) -> Any:
        """Without fast accumulation, FP8's partial sums leave the Tensor Cores at intervals, and are added in FP32."""
        given, multiply = self._given, self._multiply
        if given.a_scale_mode in (_VEC16, _VEC32):
            return (a * left) @ (b * right)
        if not self._is_narrow or given.is_fast:
            return multiply(a, b) * (left * right)
        steps = [slice(k, k + _PROMOTION_DEPTH) for k in range(0, self._k, _PROMOTION_DEPTH)]
        if given.a_scale_mode < _VEC128:
            return sum(multiply(a[..., k], b[:, k]) for k in steps) * (left * right)
        return sum(multiply(a[..., k], b[:, k]) * (left[..., k.start, None] * right[:, None, k.start]) for k in steps)

    def _compute(self, *values: np.ndarray) -> tuple[Any, ...]:
        given, epilogue, got = self._given, self._given.epilogue, dict(zip(self._inputs, values, strict=True))
        scales: dict[str, Any] = {name: got[name][..., 0][:, places] for name, places in self._places.items()}
        a, b = (_unpacked(got[name]) if self._types[0] == E2M1 else got[name] for name in "AB")
        a, b = transposed(a, given.transa), transposed(b, given.transb)
        left, right = (scales.get(name, np.ones((1, 1, 1), F32)) for name in ("a_scale", "b_scale"))
        d = got["alpha"] * self._product(a, b, left, transposed(right, 1))
        d = d + got["beta"] * scales.get("c_scale", 1) * got["C"] + (got["bias"] if epilogue & _BIAS else 0)
        aux: dict[str, Any] = {"aux_amax": 0}
        if "aux" in self._outputs:
            aux = {"aux": d * scales.get("aux_scale", 1), "aux_amax": abs(d).max(initial=0)}
        if epilogue & _RELU:
            aux["aux"], d = np.packbits(d > 0, axis=1, bitorder="little"), np.maximum(d, 0)
        elif epilogue & _DRELU:
            d = np.where(np.unpackbits(got["aux"].astype(U8), axis=1, count=self._m, bitorder="little"), d, 0)
        elif epilogue & (_GELU | _DGELU):
            x = d if epilogue & _GELU else got["aux"]
            t = np.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))
            slope = 0 if epilogue & _GELU else x * (1 - t * t) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
            d = d * (1 + t + slope) / 2
        results = {**aux, "D": d * scales.get("d_scale", 1)}
        if "d_amax" in self._outputs:
            results["d_amax"] = abs(d).max(initial=0)
        if "bias" in self._outputs:
            summed = a if epilogue & _BGRADA else b.swapaxes(1, 2) if epilogue & _BGRADB else d
            results["bias"] = summed.sum(axis=2, keepdims=True)[-self._outputs["bias"].shape[0] :]
        return tuple(results[name] for name in self._outputs)


class CublasLt(Library):
    cuda_failure = Blas.EXECUTION_FAILED

    def cublasLtMatmul(
        self, handle: Pointer, description: MatmulDesc, alpha: Pointer, a: Pointer, a_layout: Pointer,
        b: Pointer, b_layout: Pointer, beta: Pointer, c: Pointer, c_layout: Pointer, d: Pointer, d_layout: Pointer,
        algorithm: Pointer, workspace: Pointer, workspace_bytes: Size, stream: Pointer,
    ) -> None:  # fmt: skip
        product = _Matmul(self, description, (a_layout, b_layout, c_layout or d_layout, d_layout))
        product.routine(alpha, beta, (a, b, c, d)).issue(self.runtime, self.stream(stream))

    def cublasLtMatmulAlgoCheck(
        self, handle: Pointer, description: MatmulDesc, a: Pointer, b: Pointer, c: Pointer, d: Pointer,
        algorithm: Pointer, out: Pointer,
    ) -> None:  # fmt: skip
        _Matmul(self, description, (a, b, c or d, d))
        pointers.write(out, bytes(_RESULT_BYTES))

    def cublasLtMatmulAlgoGetHeuristic(
        self, handle: Pointer, description: Pointer, a: Pointer, b: Pointer, c: Pointer, d: Pointer,
        preference: Pointer, wanted: Int, out: Pointer, out_count: Pointer,
    ) -> None:  # fmt: skip
        demand(wanted > 0, "no algorithm is asked for")
        pointers.write_int(out_count, 0)
        self.cublasLtMatmulAlgoCheck(handle, self.get(description, MatmulDesc), a, b, c, d, 0, out)
        pointers.write_int(out_count, 1)

    def cublasLtMatrixTransform(
        self, handle: Pointer, given: MatrixTransformDesc, alpha: Pointer, a: Pointer, a_layout: Pointer,
        beta: Pointer, b: Pointer, b_layout: Pointer, c: Pointer, result: MatrixLayout, stream: Pointer,
    ) -> None:  # fmt: skip
        dtype, inputs, operations = data_type(given.scale_type), list[Operand](), list[int]()
        terms = ("A", alpha, a, a_layout, given.transa), ("B", beta, b, b_layout, given.transb)
        for name, factor, address, layout, operation in terms:
            if address and factor:
                described = self.get(layout, MatrixLayout)
                demand(_shape(described, operation) == _shape(result, 0), "the matrices' shapes do not agree")
                inputs.append(vector(name, factor, dtype) if given.pointer_mode else kept_scalar(name, dtype, factor))
                inputs.append(_matrix(name, address, described))
                operations.append(operation)

        def compute(*values: np.ndarray) -> Any:
            terms = zip(values[::2], values[1::2], operations, strict=True)
            return sum(factor * transposed(x, how) for factor, x, how in terms)

        scaled, outputs = dict(zip(inputs[1::2], inputs[::2], strict=True)), [_matrix("C", c, result)]
        routine = Routine("cublasLtMatrixTransform", self.memory, inputs, outputs, compute, scaled=scaled)
        routine.issue(self.runtime, self.stream(stream))
