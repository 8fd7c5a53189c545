"""cuSPARSE's products, triangular solves and conversions, which SciPy computes. None needs a workspace."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import spsolve_triangular

from warpglass.cuda.abi import Int, Long, Pointer
from warpglass.cuda.math.cublas import Cublas, Handle
from warpglass.cuda.math.operands import C64, C128, F32, F64, I32, Operand, data_type, kept_scalar, vector
from warpglass.cuda.math.routines import Library, Routine, demand
from warpglass.runtime import pointers

_INVALID_VALUE, _EXECUTION_FAILED = 3, 6
_STATUSES = {0: "success", 1: "initialization error", _INVALID_VALUE: "invalid value", 6: "execution failed"}
_INDEX_TYPES: dict[int, np.dtype[Any]] = {1: np.dtype(np.uint16), 2: I32, 3: np.dtype(np.int64)}
_VERSION, _ROW_ORDER, _IS_UPPER, _HAS_UNIT_DIAGONAL = 12600, 2, 0, 1
# How many parameters come before the size of the workspace.
_WORKSPACES = {"SpMV": 9, "SpMM": 10, "SpSV": 9, "SpSM": 10, "DenseToSparse": 4, "SparseToDense": 4}

_demand = partial(demand, status=_INVALID_VALUE)


@dataclass(eq=False)
class Dense:
    values: Operand

    bad_handle = _INVALID_VALUE


@dataclass(eq=False)
class Sparse:
    """`addresses` are those of its offsets or rows, its other indices, and its values."""

    form: str
    shape: tuple[int, int]
    count: int
    addresses: tuple[int, int, int]
    types: tuple[np.dtype[Any], ...]
    base: int
    attributes: dict[int, int] = field(default_factory=dict)

    bad_handle = _INVALID_VALUE

    @property
    def operands(self) -> list[Operand]:
        first = self.count if self.form == "coo" else self.shape[self.form == "csc"] + 1
        names = (f"the sparse matrix's {part}" for part in ("offsets", "indices", "values"))
        return list(map(vector, names, self.addresses, self.types, (first, self.count, self.count)))

    def matrix(self, first: np.ndarray, second: np.ndarray, values: np.ndarray) -> Any:
        first, second = (each.ravel().astype(np.int64) - self.base for each in (first, second))
        parts = [(first, second)] if self.form == "coo" else [second, first]
        found = getattr(scipy.sparse, f"{self.form}_array")((values.ravel(), *parts), self.shape)
        if self.form != "coo":
            found.check_format()
        return found

    def parts(self, dense: np.ndarray) -> tuple[np.ndarray, ...]:
        made = scipy.sparse.coo_array(dense[0]).asformat(self.form)
        indices = made.coords if self.form == "coo" else (made.indptr, made.indices)
        return *((each + self.base)[:, None] for each in indices), made.data[:, None]


def _transposed(matrix: Any, operation: int) -> Any:
    return matrix if not operation else matrix.T if operation == 1 else matrix.T.conj()


def _factors(a: Sparse, b: Dense, c: Dense, transa: int, transb: int) -> tuple[Sparse, Operand, Operand]:
    (m, k), (depth, n) = a.shape[:: -1 if transa else 1], b.values.shape[1:][:: -1 if transb else 1]
    _demand(k == depth and c.values.shape[1:] == (m, n), "the operands' shapes do not agree")
    return replace(a, attributes=dict(a.attributes)), b.values, c.values


def _matching(sparse: Sparse, dense: Dense) -> Operand:
    _demand(sparse.shape == dense.values.shape[1:], "the matrices' shapes do not agree")
    return dense.values


class Cusparse(Library):
    cuda_failure = _EXECUTION_FAILED

    cusparseCreate = cusparseCreateMatDescr = Cublas.cublasCreate_v2
    cusparseSpSV_createDescr = cusparseSpSM_createDescr = Cublas.cublasCreate_v2
    cusparseDestroy = cusparseDestroyMatDescr = Cublas.cublasDestroy_v2
    cusparseSpSV_destroyDescr = cusparseSpSM_destroyDescr = Cublas.cublasDestroy_v2
    cusparseSetStream, cusparseGetStream = Cublas.cublasSetStream_v2, Cublas.cublasGetStream_v2
    cusparseSetPointerMode = partial(Cublas.set_mode, name="PointerMode_v2")

    def cusparseGetVersion(self, handle: Pointer, out: Pointer) -> None:
        pointers.write_int(out, _VERSION)

    def cusparseGetErrorString(self, status: Int) -> int:
        return self.keep(_STATUSES.get(status, "unrecognized error code").encode())

    def cusparseSetMatType(self, handle: Handle) -> None:
        """Nothing here needs an analysis, or reads the older kind of descriptor."""

    cusparseSetMatIndexBase = cusparseSpMV_preprocess = cusparseSpMM_preprocess = cusparseSetMatType
    cusparseSpSV_analysis = cusparseSpSM_analysis = cusparseSetMatType

    def _create_sparse(
        self, out: Pointer, rows: Long, columns: Long, count: Long, first: Pointer, second: Pointer, values: Pointer,
        first_type: Int, second_type: Int, base: Int, type: Int, form: str,
    ) -> None:  # fmt: skip
        if form == "coo":  # which has one type for both indices
            second_type, base, type = first_type, second_type, base
        are_known = {first_type, second_type} <= _INDEX_TYPES.keys()
        _demand(min(rows, columns, count) >= 0 and are_known, "a size or a type is bad")
        types = _INDEX_TYPES[first_type], _INDEX_TYPES[second_type], data_type(type)
        self.give(out, Sparse(form, (rows, columns), count, (first, second, values), types, base))

    def cusparseCreateDnMat(
        self, out: Pointer, rows: Long, columns: Long, pitch: Long, values: Pointer, type: Int, order: Int
    ) -> None:
        _demand(min(rows, columns) >= 0 and pitch >= (columns if order == _ROW_ORDER else rows), "a size is bad")
        steps = (0, pitch, 1) if order == _ROW_ORDER else (0, 1, pitch)
        self.give(out, Dense(Operand("a dense operand", values, data_type(type), (1, rows, columns), steps)))

    def cusparseCreateDnVec(self, out: Pointer, count: Long, values: Pointer, type: Int) -> None:
        self.cusparseCreateDnMat(out, count, 1, count, values, type, 1)

    def cusparseDestroySpMat(self, descriptor: Pointer) -> None:
        if descriptor:
            self.handles.drop(descriptor, object)

    def cusparseDnMatSetValues(self, dense: Dense, values: Pointer) -> None:
        dense.values = replace(dense.values, address=values)

    def cusparseCsrSetPointers(self, sparse: Sparse, first: Pointer, second: Pointer, values: Pointer) -> None:
        sparse.addresses = first, second, values

    cusparseCreateConstDnMat, cusparseCreateConstDnVec = cusparseCreateDnMat, cusparseCreateDnVec
    cusparseDestroyDnMat = cusparseDestroyDnVec = cusparseDestroySpMat
    cusparseDnVecSetValues = cusparseDnMatSetValues
    cusparseCscSetPointers = cusparseCooSetPointers = cusparseCsrSetPointers

    def cusparseSpMatSetAttribute(self, sparse: Pointer, attribute: Int, value: Pointer) -> None:
        self.get(sparse, Sparse).attributes[attribute] = any(pointers.read_bytes(value, 4))

    def cusparseSpMatGetSize(self, sparse: Sparse, rows: Pointer, columns: Pointer, count: Pointer) -> None:
        pointers.write_wanted((rows, sparse.shape[0]), (columns, sparse.shape[1]), (count, sparse.count))

    def _issue(self, handle: int, name: str, *description: Any, **options: Any) -> None:
        stream = self.stream(self.get(handle, Handle).stream)
        Routine(f"cusparse{name}", self.memory, *description, **options).issue(self.runtime, stream)

    def cusparseSpMM(
        self, handle: Pointer, transa: Int, transb: Int, alpha: Pointer, a: Sparse, b: Dense, beta: Pointer, c: Dense,
        type: Int, name: str = "SpMM",
    ) -> None:  # fmt: skip
        sparse, dense, result = _factors(a, b, c, transa, transb)
        scalars = [self.get(handle, Handle).scalar("a scalar", each, data_type(type)) for each in (alpha, beta)]

        def compute(alpha: np.ndarray, beta: np.ndarray, b: np.ndarray, c: np.ndarray, *parts: np.ndarray) -> Any:
            return alpha * (_transposed(sparse.matrix(*parts), transa) @ _transposed(b[0], transb)) + beta * c

        inputs = [*scalars, dense, result, *sparse.operands]
        self._issue(handle, name, inputs, [result], compute, scaled={result: scalars[1]})

    def cusparseSpSM_solve(
        self, handle: Pointer, transa: Int, transb: Int, alpha: Pointer, a: Sparse, b: Dense, c: Dense, type: Int,
        name: str = "SpSM",
    ) -> None:  # fmt: skip
        sparse, dense, result = _factors(a, b, c, transa, transb)
        is_upper, is_unit = (bool(sparse.attributes.get(each)) for each in (_IS_UPPER, _HAS_UNIT_DIAGONAL))

        def compute(alpha: np.ndarray, b: np.ndarray, *parts: np.ndarray) -> Any:
            """A diagonal element that is not stored counts as 1, and a stored zero gives infinities, as on a GPU."""
            matrix, is_lower = _transposed(sparse.matrix(*parts), transa).tocoo(), is_upper == bool(transa)
            diagonal = np.ones((matrix.shape[0], 1), matrix.dtype)
            is_stored = (matrix.row == matrix.col) & (not is_unit)
            diagonal[matrix.row[is_stored], 0] = matrix.data[is_stored]
            rest = (scipy.sparse.tril(matrix, -1) if is_lower else scipy.sparse.triu(matrix, 1)).multiply(1 / diagonal)
            wanted = alpha[0] * _transposed(b[0], transb) / diagonal
            return spsolve_triangular(rest.tocsr(), wanted, is_lower, unit_diagonal=True)

        inputs = [self.get(handle, Handle).scalar("alpha", alpha, data_type(type)), dense, *sparse.operands]
        self._issue(handle, name, inputs, [result], compute)

    def cusparseSpMV(
        self, handle: Pointer, trans: Int, alpha: Pointer, a: Sparse, x: Dense, beta: Pointer, y: Dense, type: Int
    ) -> None:
        self.cusparseSpMM(handle, trans, 0, alpha, a, x, beta, y, type, "SpMV")

    def cusparseSpSV_solve(
        self, handle: Pointer, trans: Int, alpha: Pointer, a: Sparse, x: Dense, y: Dense, type: Int
    ) -> None:
        self.cusparseSpSM_solve(handle, trans, 0, alpha, a, x, y, type, "SpSV")

    def cusparseSparseToDense(self, handle: Pointer, sparse: Sparse, target: Dense) -> None:
        dense, matrix = _matching(sparse, target), replace(sparse).matrix
        self._issue(handle, "SparseToDense", sparse.operands, [dense], lambda *parts: matrix(*parts).toarray())

    def cusparseDenseToSparse_analysis(self, handle: Pointer, source: Dense, sparse: Sparse) -> None:
        dense, found = _matching(sparse, source), np.zeros(1, np.int64)
        count = kept_scalar("the count", found.dtype, found.ctypes.data)
        outputs = [count, *sparse.operands[: sparse.form != "coo"]]

        def compute(values: np.ndarray) -> tuple[Any, ...]:
            return (np.count_nonzero(values), sparse.parts(values)[0])[: len(outputs)]

        self._issue(handle, "DenseToSparse_analysis", [dense], outputs, compute)
        sparse.count = found.item()

    def cusparseDenseToSparse_convert(self, handle: Pointer, source: Dense, sparse: Sparse) -> None:
        self._issue(handle, "DenseToSparse", [_matching(sparse, source)], sparse.operands, sparse.parts)

    def _count_nonzeros(
        self, handle: Pointer, by_column: Int, m: Int, n: Int, descriptor: Pointer, a: Pointer, pitch: Int,
        counts: Pointer, out: Pointer, dtype: np.dtype[Any],
    ) -> None:  # fmt: skip
        def compute(values: np.ndarray) -> tuple[Any, ...]:
            return np.count_nonzero(values[0], axis=0 if by_column else 1)[:, None], np.count_nonzero(values)

        _demand(0 <= m <= pitch and n >= 0, "a size is bad")
        total = self.get(handle, Handle).scalar("the total", out, I32)
        outputs = [vector("the counts", counts, I32, n if by_column else m), total]
        self._issue(handle, "Xnnz", [Operand("A", a, dtype, (1, m, n), (0, 1, pitch))], outputs, compute)


def _no_workspace(self: Cusparse, *words: int) -> None:
    pointers.write_word(words[-1], 0)


for _name, _count in _WORKSPACES.items():
    Cusparse.export(f"cusparse{_name}_bufferSize", _no_workspace, [Pointer] * (_count + 1))
for _name in ("Csr", "Csc", "Coo", "ConstCsr", "ConstCsc", "ConstCoo"):
    Cusparse.export(f"cusparseCreate{_name}", partial(Cusparse._create_sparse, form=_name[-3:].lower()))
for _name, _type in {"S": F32, "D": F64, "C": C64, "Z": C128}.items():
    Cusparse.export(f"cusparse{_name}nnz", partial(Cusparse._count_nonzeros, dtype=_type))
