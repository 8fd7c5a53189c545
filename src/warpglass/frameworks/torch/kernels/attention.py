"""The flash, memory-efficient and cuDNN back ends of attention, over one implementation."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warpglass.frameworks.torch.calls import Call, MissingOperatorError, deliver, implements
from warpglass.frameworks.torch.kernels.native import quickest

aten = torch.ops.aten

_MOST_SCORES = 1 << 24  # that are held at once
_TOP_LEFT, _BOTTOM_RIGHT = 1, 2  # where a causal mask's diagonal starts or ends
_WINDOW = ("window_size_left", "window_size_right")


@dataclass
class Attention:
    """Tensors are [batch, head, position, feature]. Query i sees the keys from `left` before i + `shift` to `right`
    after it. Dropout draws from `seed`, so that the backward pass finds the same mask."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    bias: Tensor | None = None
    dropout: float = 0.0
    seed: int = 0
    shift: int = 0
    left: int | None = None
    right: int | None = None

    @property
    def _factor(self) -> float:
        return float(self.q.shape[-1] ** -0.5) if self.scale is None else self.scale

    @property
    def _is_plain(self) -> bool:
        """Whether the CPU's own fused kernel computes it."""
        is_windowed = self.left is not None or (self.right is not None and bool(self.right or self.shift))
        is_square = self.q.shape[-1] == self.v.shape[-1] and self.q.numel() * self.k.numel() > 0
        return is_square and not (self.dropout or is_windowed) and self.bias is None

    def _blocks(self) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
        """Rows of queries, their scores, and what dropout multiplies their weights by."""
        keys, (batch, heads, queries, _) = self._for_each_head(self.k), self.q.shape
        step = max(_MOST_SCORES // max(batch * heads * keys.shape[2], 1), 1)
        generator = torch.Generator().manual_seed(self.seed)
        for first in range(0, queries, step):
            rows = slice(first, min(first + step, queries))
            scores = self.q[:, :, rows].float() @ keys.mT * self._factor
            if self.bias is not None:
                scores += self.bias.expand(batch, heads, queries, -1)[:, :, rows]
            distance = torch.arange(keys.shape[2]) - torch.arange(rows.start, rows.stop)[:, None] - self.shift
            if self.left is not None:
                scores.masked_fill_(distance < -self.left, -torch.inf)
            if self.right is not None:
                scores.masked_fill_(distance > self.right, -torch.inf)
            kept = torch.rand(scores.shape, generator=generator) >= self.dropout if self.dropout else None
            yield rows, scores, 1.0 if kept is None else kept / max(1 - self.dropout, 1e-30)

    def _for_each_head(self, shared: Tensor) -> Tensor:
        return shared.float().repeat_interleave(self.q.shape[1] // shared.shape[1], 1)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp of each query's scores."""
        if self._is_plain:
            fused = aten._scaled_dot_product_flash_attention_for_cpu
            return tuple(fused(*_dense_rows(self.q, self.k, self.v), 0.0, self.right is not None, scale=self.scale))
        values = self._for_each_head(self.v)
        out, sums = torch.empty(*self.q.shape[:3], values.shape[-1]), torch.empty(self.q.shape[:3])
        for rows, scores, kept in self._blocks():
            sums[:, :, rows] = scores.logsumexp(-1)
            out[:, :, rows] = _weights(scores, sums[:, :, rows]) * kept @ values
        return out, sums

    def backward(self, grad: Tensor, out: Tensor, sums: Tensor, of_bias: bool = False) -> list[Tensor | None]:
        """The gradients of q, k, v and the bias."""
        sums = sums.reshape(*self.q.shape[:2], -1)[..., : self.q.shape[2]]
        if self._is_plain:
            fused = aten._scaled_dot_product_flash_attention_for_cpu_backward
            tensors = _dense_rows(grad, self.q, self.k, self.v, out)
            return [*fused(*tensors, sums, 0.0, self.right is not None, scale=self.scale), None]
        keys, values, grad = self._for_each_head(self.k), self._for_each_head(self.v), grad.float()
        dq, dk, dv = torch.empty(self.q.shape), torch.zeros(keys.shape), torch.zeros(values.shape)
        dbias = torch.empty(*self.q.shape[:3], keys.shape[2]) if of_bias else None
        means = (grad * out).sum(-1, keepdim=True)
        for rows, scores, kept in self._blocks():
            weights = _weights(scores, sums[:, :, rows])
            dscores = weights * (grad[:, :, rows] @ values.mT * kept - means[:, :, rows])
            dv += (weights * kept).mT @ grad[:, :, rows]
            dq[:, :, rows] = dscores @ keys * self._factor
            dk += dscores.mT @ self.q[:, :, rows].float() * self._factor
            if dbias is not None:
                dbias[:, :, rows] = dscores
        return [dq, *(each.unflatten(1, (self.k.shape[1], -1)).sum(2) for each in (dk, dv)), dbias]


def _dense_rows(*tensors: Tensor) -> list[Tensor]:
    return [each if each.stride(-1) == 1 else each.contiguous() for each in map(quickest, tensors)]


def _weights(scores: Tensor, sums: Tensor) -> Tensor:
    """A query that sees no key has none."""
    return (scores - sums.masked_fill(sums.isinf(), 0)[..., None]).exp_()


def _new_seed(call: Call) -> int:
    """It is left in the result that stands for the generator's state."""
    if not call.arguments.get("dropout_p"):
        return 0
    seed = int(call.generator.initial_seed() >> 1)
    has_late_state = "cudnn" in call.name or "product_flash" in call.name
    call.results[6 if has_late_state else 2].view(torch.int64).fill_(seed)
    return seed


def _saved_seed(call: Call) -> int:
    given = call.arguments
    state: Tensor = given.get("rng_state", given.get("philox_seed"))
    return int(state.view(torch.int64).flatten()[0]) if given["dropout_p"] else 0


def _batch(call: Call, seed: int) -> Attention:
    """Of a back end of scaled_dot_product_attention. Flash's causal mask ends at the last key."""
    given = call.arguments.get
    q, k, v = call.arguments["query"], call.arguments["key"], call.arguments["value"]
    shift, right = (k.shape[2] - q.shape[2]) * ("flash" in call.name), 0 if given("is_causal") else None
    return Attention(q, k, v, given("scale"), given("attn_bias"), given("dropout_p", 0.0), seed, shift, right=right)


@implements("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_efficient_attention")
def _forward(call: Call, q: Tensor, *args: Any, **kwargs: Any) -> Any:
    out, sums = _batch(call, _new_seed(call)).forward()
    if call.arguments["compute_log_sumexp"]:
        padded = call.results[1].flatten(2)
        padded[..., : q.shape[2]], padded[..., q.shape[2] :] = sums, torch.inf
    return [out]


@implements("_scaled_dot_product_flash_attention.default")
def _flash_forward(call: Call, *args: Any, **kwargs: Any) -> Any:
    return _batch(call, _new_seed(call)).forward()


@implements(*(f"_scaled_dot_product_{library}_attention_backward" for library in ("cudnn", "efficient", "flash")))
def _backward(call: Call, grad: Tensor, *args: Any, **kwargs: Any) -> Any:
    attention, given = _batch(call, _saved_seed(call)), call.arguments
    of_bias = attention.bias is not None and "grad_input_mask" in given and given["grad_input_mask"][3]
    return attention.backward(grad, given["out"], given["logsumexp"], of_bias)


def _starts(call: Call, axis: str) -> Tensor | None:
    """Of the packed sequences of queries, "q", or of keys, "k"."""
    return call.arguments.get(f"cum_seq_{axis}", call.arguments.get(f"cu_seqlens_{axis}"))


def _sequences(starts: Tensor | None, tensor: Tensor, used: Tensor | None = None) -> list[Tensor]:
    """Views of [1, head, position, feature], from [batch, position, head, feature] or from one packed run of them."""
    if starts is None:
        rows = list(tensor)
    else:
        packed, edges = tensor.flatten(0, -3), starts.tolist()
        rows = [packed[first:last] for first, last in itertools.pairwise(edges)]
    lengths = [None] * len(rows) if used is None else used.tolist()
    return [row[:length].transpose(0, 1)[None] for row, length in zip(rows, lengths, strict=True)]


def _each_sequence(call: Call, seed: int) -> Iterator[Attention]:
    """Of a call below scaled_dot_product_attention."""
    given = call.arguments.get
    if given("block_table") is not None:
        raise MissingOperatorError(f"{call.name} with a block table")
    used, bias, slopes = given("seqused_k", given("seqlen_k")), given("bias", given("attn_bias")), given("alibi_slopes")
    keys, values = (_sequences(_starts(call, "k"), given(name), used) for name in ("key", "value"))
    mask = given("custom_mask_type", _BOTTOM_RIGHT if "flash" in call.name else _TOP_LEFT * given("is_causal", False))
    is_causal = given("is_causal", False) if "flash" in call.name else bool(mask)
    left, right = (size if size is not None and size >= 0 else None for size in map(given, _WINDOW))
    if window := given("window_size"):
        left = window - 1
    queries, dropout = _sequences(_starts(call, "q"), given("query")), given("dropout_p", 0.0)
    for index, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        shift = (k.shape[2] - q.shape[2]) * (mask == _BOTTOM_RIGHT)
        own = None if bias is None else bias[min(index, len(bias) - 1), None]
        if slopes is not None:
            distance = (torch.arange(q.shape[2])[:, None] + shift - torch.arange(k.shape[2])).abs()
            own = -(slopes if slopes.dim() == 1 else slopes[index])[:, None, None] * distance
        yield Attention(q, k, v, given("scale"), own, dropout, seed + index, shift, left, 0 if is_causal else right)


def _sums_of(sums: Tensor, starts: Tensor | None, index: int) -> Tensor:
    """One sequence's, as [1, head, position]."""
    if sums.dim() == 2 and starts is not None:
        return sums[None, :, starts[index] : starts[index + 1]]
    return sums[index, None].flatten(2)


@implements(
    *("_flash_attention_forward.default", "_flash_attention_forward_no_dropout_inplace"),
    *("_efficient_attention_forward", "_cudnn_attention_forward"),
)
def _sequences_forward(call: Call, *args: Any, **kwargs: Any) -> Any:
    out, sums = (args[0], call.results) if call.signature.written else call.results[:2]
    outs = _sequences(starts := _starts(call, "q"), out)
    for index, attention in enumerate(_each_sequence(call, _new_seed(call))):
        values, own = attention.forward()
        outs[index].copy_(values)
        if sums is not None and sums.numel():
            _sums_of(sums, starts, index)[..., : own.shape[2]] = own
    return []


@implements("_flash_attention_backward", "_efficient_attention_backward", "_cudnn_attention_backward")
def _sequences_backward(call: Call, grad: Tensor, *args: Any, **kwargs: Any) -> Any:
    given, starts, k_starts = call.arguments, _starts(call, "q"), _starts(call, "k")
    grads, outs = _sequences(starts, grad), _sequences(starts, given["out"])
    dq, dk, dv = (each.zero_() for each in call.results[:3])
    targets = _sequences(starts, dq), _sequences(k_starts, dk), _sequences(k_starts, dv)
    dbias = call.results[3] if given.get("bias_requires_grad") else None
    for index, attention in enumerate(_each_sequence(call, _saved_seed(call))):
        sums = _sums_of(given["logsumexp"], starts, index)
        *found, own_dbias = attention.backward(grads[index], outs[index], sums, dbias is not None)
        deliver([each[index] for each in targets], found)
        if dbias is not None and own_dbias is not None:
            dbias[index] = own_dbias[0]
    return []
