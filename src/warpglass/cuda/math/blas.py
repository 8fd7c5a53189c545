"""cuBLAS's routines. Each names its operands, and says what becomes of them as dense arrays with a batch axis first."""

from __future__ import annotations

from typing import Any

import numpy as np

from warpglass import operators
from warpglass.cuda.math.calls import Call, routine
from warpglass.cuda.math.cublas import Blas, demand
from warpglass.cuda.math.operands import C128, F32, F64, I32, Banded, Operand, data_type, vector
from warpglass.cuda.math.products import COMPUTE_16F, COMPUTE_32F, FAST_TF32, OWN_COMPUTE_TYPES, Multiplier, transposed
from warpglass.runtime import pointers

_ADJOINT = 2
_TENSOR_OP_MATH, _TF32_MATH, _MATH_MODE_MASK = 1, 3, 15
_GEMM = "transa transb m n k alpha A {0}ldA B {1}ldB beta C {2}ldC"
_TYPED_GEMM = _GEMM.format("Atype ", "Btype ", "Ctype ")


def _forwards(call: Call) -> Operand:
    """These routines take nothing of a vector whose step is not positive."""
    return call.vector("x", call.n * (call.incx > 0))


def _flops(call: Call, count: float, *operands: Operand) -> operators.Work:
    """`count` multiply-adds, for a routine that has no model of its own. The last operand is the result."""
    flops = count * operands[-1].shape[0] * (8 if call.dtype.kind == "c" else 2)
    read = sum(each.size for each in operands)
    return operators.Roofline(read, operands[-1].size, flops, "fp64" if call.real == F64 else "fp32")


@routine("[SDCZ]copy", "n x incx y incy")
def copy(call: Call) -> None:
    call.issue([call.vector("x")], [call.vector("y")], lambda x: x)


@routine("[SDCZ]swap", "n x incx y incy")
def swap(call: Call) -> None:
    both = [call.vector("x"), call.vector("y")]
    call.issue(both, both, lambda x, y: (y, x))


@routine("[SDCZ]scal [Cs,Zd]scal", "n alpha x incx")
@routine("ScalEx", "n alpha alphatype x xtype incx execution")
def scale(call: Call) -> None:
    x, is_real = _forwards(call), call.name.endswith(("Csscal", "Zdscal"))
    call.issue([call.scalar("alpha", call.real if is_real else None), x], [x], np.multiply)


@routine("[SDCZ]axpy", "n alpha x incx y incy")
@routine("AxpyEx", "n alpha alphatype x xtype incx y ytype incy execution")
def add_multiple(call: Call) -> None:
    alpha, x, y = call.scalar("alpha"), call.vector("x"), call.vector("y")
    # In double precision the product is exact, as in a fused multiply-add.
    call.issue([alpha, x, y], [y], lambda a, x, y: a.astype(np.result_type(a, F64)) * x + y, scaled={x: alpha})


@routine("[SD]dot [CZ]dotu [CZ]dotc", "n x incx y incy result")
@routine("DotEx DotcEx", "n x xtype incx y ytype incy result resulttype execution")
def dot(call: Call) -> None:
    inputs, is_conjugate = [call.vector("x"), call.vector("y")], call.family == "dotc"
    call.issue(inputs, [call.scalar("result")], lambda x, y: ((x.conj() if is_conjugate else x) * y).sum())


def _magnitudes(x: np.ndarray) -> np.ndarray:
    return np.asarray(abs(x.real) + abs(x.imag)).ravel()


@routine("[S,D,Sc,Dz]nrm2 [S,D,Sc,Dz]asum", "n x incx result")
@routine("Nrm2Ex AsumEx", "n x xtype incx result resulttype execution")
def norm(call: Call) -> None:
    def compute(x: np.ndarray) -> Any:
        if call.family == "asum":
            return _magnitudes(x).sum()
        largest = float(np.nan_to_num(abs(x).max(initial=0), nan=1, posinf=1)) or 1  # so that no square overflows
        return largest * np.linalg.norm(x.astype(C128).ravel() / largest)

    call.issue([_forwards(call)], [call.scalar("result", None if call.has("resulttype") else call.real)], compute)


@routine("I[sdcz]amax I[sdcz]amin", "n x incx result")
@routine("IamaxEx IaminEx", "n x xtype incx result")
def extreme(call: Call) -> None:
    find, index = np.argmax if call.family.endswith("max") else np.argmin, np.dtype(np.int64) if call.is_wide else I32
    call.issue([_forwards(call)], [call.scalar("result", index)], lambda x: find(_magnitudes(x)) + 1 if x.size else 0)


@routine("[SDCZ]rot [Cs,Zd]rot", "n x incx y incy c s")
def rotate(call: Call) -> None:
    both, sine = [call.vector("x"), call.vector("y")], call.real if call.name.endswith(("Csrot", "Zdrot")) else None
    inputs = [*both, call.scalar("c", call.real), call.scalar("s", sine)]
    call.issue(inputs, both, lambda x, y, c, s: (c * x + s * y, c * y - s.conj() * x))


@routine("[SD]rotg", "pa pb c s")
def givens(call: Call) -> None:
    def compute(a: np.ndarray, b: np.ndarray) -> tuple[Any, ...]:
        is_first = (abs(a) > abs(b)).item()
        r = np.copysign(np.hypot(a, b), a if is_first else b)
        c, s = (a / r, b / r) if r else (1, 0)
        return r, s if is_first or not r else 1 / c if c else 1, c, s

    call.issue([call.scalar("pa"), call.scalar("pb")], list(map(call.scalar, ("pa", "pb", "c", "s"))), compute)


@routine("[SD]rotm", "n x incx y incy param")
def rotate_modified(call: Call) -> None:
    def compute(x: np.ndarray, y: np.ndarray, parameters: np.ndarray) -> tuple[Any, ...]:
        flag, xx, yx, xy, yy = parameters.ravel()
        forms = {-1: (xx, yx, xy, yy), 0: (1, yx, xy, 1), 1: (xx, -1, 1, yy)}
        xx, yx, xy, yy = forms.get(int(flag), (1, 0, 0, 1))
        return xx * x + xy * y, yx * x + yy * y

    both = [call.vector("x"), call.vector("y")]
    call.issue([*both, call.scalar("param", count=5)], both, compute)


@routine("[SDCZ]gemv", "trans m n alpha A ldA x incx beta y incy", is_batched=True)
@routine("[SDCZ]gbmv", "trans m n kl ku alpha A ldA x incx beta y incy")
def general_by_vector(call: Call) -> None:
    is_band = call.family == "gbmv"
    a = call.matrix("A", call.m, call.n, least_pitch=(call.kl + call.ku + 1) * is_band)
    a = Banded(**vars(a), below=call.kl, above=call.ku, storage="band") if is_band else a
    rows, columns = (call.n, call.m) if call.trans else (call.m, call.n)
    y = call.vector("y", rows if columns else 0)
    call.update(y, [a, call.vector("x", columns)], lambda alpha, a, x: alpha * (transposed(a, call.trans) @ x))


@routine("[SDCZ]symv [CZ]hemv", "uplo n alpha A ldA x incx beta y incy")
@routine("[SD]sbmv [CZ]hbmv", "uplo n k alpha A ldA x incx beta y incy")
@routine("[SD]spmv [CZ]hpmv", "uplo n alpha A x incx beta y incy")
def symmetric_by_vector(call: Call) -> None:
    call.update(call.vector("y"), [call.triangle("A", call.n), call.vector("x")], lambda alpha, a, x: alpha * (a @ x))


def _solved(a: np.ndarray, b: np.ndarray, is_lower: bool) -> np.ndarray:
    """By substitution, so that a singular matrix gives infinities and no error."""
    x = np.array(np.broadcast_to(b, (*a.shape[:2], b.shape[2])), np.result_type(a, b))
    for row in range(a.shape[1])[:: 1 if is_lower else -1]:
        known, here = slice(row) if is_lower else slice(row + 1, None), slice(row, row + 1)
        x[:, here] = (x[:, here] - a[:, here, known] @ x[:, known]) / a[:, here, here]
    return x


def _triangular(call: Call, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The product with a triangular matrix or with its inverse, on the side that the call names."""
    a, is_lower = transposed(a, call.trans), bool(call.uplo) == bool(call.trans)
    if call.family[2] == "m":
        return np.asarray(b @ a if call.side else a @ b)
    if call.side:
        return _solved(a.swapaxes(1, 2), b.swapaxes(1, 2), not is_lower).swapaxes(1, 2)
    return _solved(a, b, is_lower)


@routine("[SDCZ]trmv [SDCZ]trsv", "uplo trans diag n A ldA x incx")
@routine("[SDCZ]tbmv [SDCZ]tbsv", "uplo trans diag n k A ldA x incx")
@routine("[SDCZ]tpmv [SDCZ]tpsv", "uplo trans diag n A x incx")
def triangular_by_vector(call: Call) -> None:
    x = call.vector("x")
    call.issue([call.triangle("A", call.n), x], [x], lambda a, x: _triangular(call, a, x))


@routine("[SD]ger [CZ]geru [CZ]gerc", "m n alpha x incx y incy A ldA")
def add_outer_product(call: Call) -> None:
    a, operation = call.matrix("A", call.m, call.n), _ADJOINT if call.family == "gerc" else 1
    inputs = [call.scalar("alpha"), call.vector("x", call.m), call.vector("y"), a]
    call.issue(inputs, [a], lambda alpha, x, y, a: a + alpha * x * transposed(y, operation))


def _rank_update(call: Call, alpha: np.ndarray, a: np.ndarray, b: np.ndarray | None = None) -> Any:
    """Of the matrices' columns, and symmetric or Hermitian as the routine's name says."""
    mirror = _ADJOINT if call.family[0] == "h" else 1
    term = alpha * (a @ transposed(a if b is None else b, mirror))
    return term + transposed(term, mirror) if "2" in call.family else term


@routine("[SDCZ]syr [CZ]her", "uplo n alpha x incx A ldA")
@routine("[SD]spr [CZ]hpr", "uplo n alpha x incx A")
@routine("[SDCZ]syr2 [CZ]her2", "uplo n alpha x incx y incy A ldA")
@routine("[SD]spr2 [CZ]hpr2", "uplo n alpha x incx y incy A")
def add_symmetric_outer_product(call: Call) -> None:
    a, vectors = call.triangle("A", call.n), [call.vector(name) for name in "xy" if call.has(name)]
    alpha = call.scalar("alpha", call.real if call.family in ("her", "hpr") else None)
    call.issue([a, alpha, *vectors], [a], lambda a, *rest: a + _rank_update(call, *rest))


@routine("[SDCZ]syrk [CZ]herk", "uplo trans n k alpha A ldA beta C ldC")
@routine("[SDCZ]syr2k [CZ]her2k [SDCZ]syrkx [CZ]herkx", "uplo trans n k alpha A ldA B ldB beta C ldC")
def add_rank_k(call: Call) -> None:
    c, is_hermitian = call.triangle("C", call.n), call.family[0] == "h"
    factors = [call.matrix(name, call.n, call.k, call.trans) for name in "AB" if call.has(name)]
    operation = call.trans and 1 + is_hermitian

    def term(alpha: np.ndarray, *values: np.ndarray) -> Any:
        return _rank_update(call, alpha, *(transposed(each, operation) for each in values))

    work = _flops(call, call.n**2 * call.k / (1 if "2" in call.family else 2), *factors, c)
    alpha, beta = call.real if call.family == "herk" else None, call.real if is_hermitian else None
    call.update(c, factors, term, alpha=alpha, beta=beta, work=work)


@routine("[SDCZ]symm [CZ]hemm", "side uplo m n alpha A ldA B ldB beta C ldC")
def symmetric_product(call: Call) -> None:
    a, b, c = call.triangle("A", call.n if call.side else call.m), *(call.matrix(x, call.m, call.n) for x in "BC")
    work = _flops(call, call.m * call.n * a.shape[1], a, b, c)
    call.update(c, [a, b], lambda alpha, a, b: alpha * (b @ a if call.side else a @ b), work=work)


@routine("[SDCZ]trsm", "side uplo trans diag m n alpha A ldA B ldB")
@routine("[SDCZ]trsmBatched", "side uplo trans diag m n alpha A ldA B ldB batch")
@routine("[SDCZ]trmm", "side uplo trans diag m n alpha A ldA B ldB C ldC")
def triangular_product(call: Call) -> None:
    alpha, a = call.scalar("alpha"), call.triangle("A", call.n if call.side else call.m)
    b = call.matrix("B", call.m, call.n)
    c = call.matrix("C", call.m, call.n) if call.has("C") else b

    def compute(alpha: np.ndarray, a: np.ndarray, b: np.ndarray) -> Any:
        return _triangular(call, a, alpha * b) if alpha.any() else 0

    call.issue([alpha, a, b], [c], compute, _flops(call, call.m * call.n * a.shape[1] / 2, a, c), {a: alpha, b: alpha})


def _compute_type(call: Call) -> int:
    """Old programs give GemmEx a cudaDataType in its place."""
    if call.compute >= COMPUTE_16F and call.compute != COMPUTE_32F:
        return call.compute
    dtype = data_type(call.compute) if 0 < call.compute < COMPUTE_16F else call.real
    allows_tf32 = call.handle.modes.get("MathMode", 0) & _MATH_MODE_MASK in (_TENSOR_OP_MATH, _TF32_MATH)
    return OWN_COMPUTE_TYPES.get(dtype, FAST_TF32 if allows_tf32 and call.type_of("A") == F32 else COMPUTE_32F)


@routine("[HSDCZ]gemm [C]gemm3m", _GEMM.format("", "", ""), is_batched=True)
@routine("[Z]gemm3m", _GEMM.format("", "", ""))
@routine("[SC]gemmEx", _TYPED_GEMM)
@routine("GemmEx", f"{_TYPED_GEMM} compute algorithm", is_batched=True)
def general_product(call: Call) -> None:
    a, b = call.matrix("A", call.m, call.k, call.transa), call.matrix("B", call.k, call.n, call.transb)
    c = call.matrix("C", call.m, call.n)
    multiply = Multiplier.of(call.runtime.context, _compute_type(call), a.dtype, b.dtype, c.dtype)
    adds = (beta := call.scalar("beta", multiply.scalar)).kept is None or bool(beta.get().any())

    def term(alpha: np.ndarray, a: np.ndarray, b: np.ndarray) -> Any:
        return alpha * multiply(transposed(a, call.transa), transposed(b, call.transb))

    work = multiply.work(a, b, c, call.k, (call.transa, call.transb), adds)
    call.update(c, [a, b], term, alpha=multiply.scalar, beta=multiply.scalar, work=work)


@routine("[SDCZ]geam", "transa transb m n alpha A ldA beta B ldB C ldC")
def add_matrices(call: Call) -> None:
    alpha, beta = call.scalar("alpha"), call.scalar("beta")
    a, b = call.matrix("A", call.m, call.n, call.transa), call.matrix("B", call.m, call.n, call.transb)

    def compute(alpha: np.ndarray, a: np.ndarray, beta: np.ndarray, b: np.ndarray) -> Any:
        return alpha * transposed(a, call.transa) + beta * transposed(b, call.transb)

    call.issue([alpha, a, beta, b], [call.matrix("C", call.m, call.n)], compute, scaled={a: alpha, b: beta})


@routine("[SDCZ]dgmm", "side m n A ldA x incx C ldC")
def diagonal_product(call: Call) -> None:
    inputs = [call.matrix("A", call.m, call.n), call.vector("x", call.n if call.side else call.m)]
    call.issue(inputs, [call.matrix("C", call.m, call.n)], lambda a, x: a * transposed(x, call.side))


def _integers(call: Call, name: str, count: int) -> list[Operand]:
    """`count` for each matrix of the batch, unless the pointer is null."""
    return [vector(name, address, I32, count, call.batch, count)] if (address := getattr(call, name)) else []


def _first_zero(lu: np.ndarray) -> np.ndarray:
    is_zero = np.einsum("bii->bi", lu) == 0
    return np.asarray((is_zero.argmax(1) + 1) * is_zero.any(1))[:, None, None]


@routine("[SDCZ]getrfBatched", "n A ldA pivots info batch")
def factorize(call: Call) -> None:
    def compute(lu: np.ndarray) -> tuple[np.ndarray, ...]:
        each, pivots = np.arange(call.batch), np.zeros((call.batch, call.n, 1), I32)
        for j in range(call.n):
            best = j + _magnitudes(lu[:, j:, j]).reshape(call.batch, -1).argmax(1) * bool(call.pivots)
            lu[each, j], lu[each, best], pivots[:, j, 0] = lu[each, best], lu[each, j], best + 1
            lu[:, j + 1 :, j] /= np.where(lu[:, j, j] == 0, 1, lu[:, j, j])[:, None]
            lu[:, j + 1 :, j + 1 :] -= lu[:, j + 1 :, j, None] * lu[:, None, j, j + 1 :]
        return (lu, _first_zero(lu), pivots)[: len(outputs)]

    demand(call.info, "info is null")
    a = call.matrix("A", call.n, call.n)
    outputs = [a, *_integers(call, "info", 1), *_integers(call, "pivots", call.n)]
    call.issue([a], outputs, compute, _flops(call, call.n**3 / 3, a))


@routine("[SDCZ]getriBatched", "n A ldA pivots B ldB info batch")
@routine("[SDCZ]getrsBatched", "trans n k A ldA pivots B ldB info batch")
def solve_factorized(call: Call) -> None:
    is_inverse, identity = not call.has("k"), np.eye(call.n, dtype=call.dtype)[None]

    def compute(lu: np.ndarray, *rest: np.ndarray) -> Any:
        order, each = np.tile(np.arange(call.n), (call.batch, 1)), np.arange(call.batch)
        for j, other in enumerate(rest[0][..., 0].T.astype(int) - 1 if call.pivots else ()):
            order[each, j], order[each, other] = order[each, other], order[each, j]
        lower, upper = (transposed(part, call.trans) for part in (np.tril(lu, -1) + identity, np.triu(lu)))
        b = np.broadcast_to(identity, lu.shape) if is_inverse else rest[-1]
        if call.trans:
            return _solved(lower, _solved(upper, b, True), False)[each[:, None], order.argsort(1)]
        x = _solved(upper, _solved(lower, b[each[:, None], order], True), False)
        return (x, _first_zero(lu)) if is_inverse else x

    a, b = call.matrix("A", call.n, call.n), call.matrix("B", call.n, call.n if is_inverse else call.k)
    inputs, outputs = [a, *_integers(call, "pivots", call.n)], [b]
    demand(call.info, "info is null")
    if is_inverse:
        outputs += _integers(call, "info", 1)
    else:
        inputs.append(b)
        pointers.write_int(call.info, 0)
    call.issue(inputs, outputs, compute, _flops(call, call.n**2 * b.shape[2], a, b))


@routine("[SDCZ]geqrfBatched", "m n A ldA B info batch")
@routine("[SDCZ]gelsBatched", "trans m n k A ldA C ldC info singular batch")
def least_squares(call: Call) -> None:
    """Both leave R and the Householder vectors in A. B gets the vectors' factors, or C the solution and residue."""

    def compute(a: np.ndarray, c: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        factored, factors = np.linalg.qr(a, "raw")
        factored = factored.swapaxes(1, 2)
        if c is None:
            return factored, factors[..., None]
        c = transposed(np.linalg.qr(a, "complete").Q, _ADJOINT) @ c
        c[:, : call.n] = _solved(r := factored[:, : call.n], c[:, : call.n], False)
        return (factored, c, _first_zero(r))[: len(outputs)]

    demand(call.info, "info is null")
    demand(
        call.has("B") or (call.m >= call.n and not call.trans), "A must be tall, and plain", status=Blas.NOT_SUPPORTED
    )
    a = call.matrix("A", call.m, call.n)
    other = call.matrix("B", min(call.m, call.n), 1) if call.has("B") else call.matrix("C", call.m, call.k)
    outputs = [a, other, *_integers(call, "singular", 1)]
    pointers.write_int(call.info, 0)
    call.issue([a] if call.has("B") else [a, other], outputs, compute, _flops(call, call.m * call.n**2, a))
