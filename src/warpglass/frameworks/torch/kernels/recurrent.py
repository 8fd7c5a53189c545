"""Recurrent layers: cuDNN's whole stacks, and torch's own fused cells."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpglass.engine.threads import Pool
from warpglass.frameworks.torch import private
from warpglass.frameworks.torch.calls import Call, implements, lays_out
from warpglass.frameworks.torch.kernels.native import widened

aten = torch.ops.aten

_KEPT_STATES = (1, 1, 5, 6)  # of each step and layer, as measured on an H100
_SEED_BYTES = 8


class _Stack(NamedTuple):
    mode: int
    hidden: int
    projected: int
    layers: int
    batch_first: bool
    dropout: float
    is_training: bool
    is_bidirectional: bool
    batch_sizes: list[int]

    def run(self, x: Tensor, h: Tensor, c: Tensor | None, weights: list[Tensor], seed: int) -> list[Tensor]:
        """A layer at a time, so that the backward pass can draw the same dropout masks."""
        generator, directions = torch.Generator().manual_seed(seed), 1 + self.is_bidirectional
        count, layer_of, ends = len(weights) // self.layers, getattr(aten, private.RNN_MODES[self.mode]), []
        settings = count // directions >= 4, 1, 0.0, True, self.is_bidirectional
        for layer in range(self.layers):
            if layer and self.dropout and self.is_training:
                x = x * (torch.rand(x.shape, generator=generator) >= self.dropout) / max(1 - self.dropout, 1e-30)
            own = weights[layer * count : (layer + 1) * count]
            rows = slice(layer * directions, (layer + 1) * directions)
            state = h[rows] if c is None else [h[rows], c[rows]]
            if self.batch_sizes:
                x, *end = layer_of.data(x, torch.tensor(self.batch_sizes), state, own, *settings)
            else:
                x, *end = layer_of.input(x, state, own, *settings, self.batch_first)
            ends.append(end)
        return [x, *map(torch.cat, zip(*ends, strict=True))]


@lays_out("_cudnn_rnn")
def _stack_layouts(x: Tensor, weights: Any, stride: int, flat: Any, h: Tensor, c: Tensor | None, *rest: Any) -> Any:
    """Training keeps each step's gates and states for the backward pass."""
    stack = _Stack(*rest[:9])
    steps, width = x.numel() // x.shape[-1], (1 + stack.is_bidirectional) * (stack.projected or stack.hidden)
    if stack.batch_first and not stack.batch_sizes:
        out = x.new_empty(x.shape[1], x.shape[0], width).transpose(0, 1)
    else:
        out = x.new_empty(*x.shape[:-1], width)
    vectors = (1 + stack.is_bidirectional) * (stack.layers * (_KEPT_STATES[stack.mode] + 1) - 1)
    kept = max(steps * vectors * stack.hidden * x.itemsize, _SEED_BYTES)
    states = h.contiguous(), x.new_empty(0) if c is None else c.contiguous()
    return out, *states, x.new_empty(kept * stack.is_training, dtype=torch.uint8), x.new_empty(0)


@implements("_cudnn_rnn")
def _stack(call: Call, x: Tensor, weights: Any, stride: int, flat: Any, h: Tensor, c: Tensor | None, *rest: Any) -> Any:
    seed = call.generator.initial_seed() >> 1
    call.results[3][:_SEED_BYTES].view(torch.int64).fill_(seed)
    return _Stack(*rest[:9]).run(widened(x), widened(h), widened(c), list(map(widened, weights)), seed)


@lays_out("_cudnn_rnn_backward")
def _gradient_layouts(x: Tensor, weights: Any, stride: int, flat: Any, h: Tensor, c: Tensor | None, *rest: Any) -> Any:
    if not _Stack(*rest[4:13]).is_training:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    return x.contiguous(), h.contiguous(), c if c is None else c.contiguous(), [each.contiguous() for each in weights]


@implements("_cudnn_rnn_backward")
def _stack_backward(
    call: Call, x: Tensor, weights: Any, stride: int, flat: Any, h: Tensor, c: Tensor | None, out: Tensor, *rest: Any
) -> Any:
    grads, stack, seed = rest[:3], _Stack(*rest[3:12]), int(rest[13][:_SEED_BYTES].view(torch.int64))

    def differentiate() -> Any:
        inputs = [each if each is None else widened(each).clone().requires_grad_() for each in (x, h, c, *weights)]
        results = stack.run(inputs[0], inputs[1], inputs[2], inputs[3:], seed)
        pairs = [(result, widened(grad)) for result, grad in zip(results, grads, strict=False) if grad is not None]
        leaves = [each for each in inputs if each is not None]
        found = iter(torch.autograd.grad([a for a, _ in pairs], leaves, [b for _, b in pairs], materialize_grads=True))
        dx, dh, dc, *dweights = (each if each is None else next(found) for each in inputs)
        return dx, dh, dc, dweights

    with Pool(1) as pool:  # this thread may be in the middle of the program's backward pass
        return pool.submit(differentiate).result()


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return widened(gates) if bias is None else widened(gates) + bias


@implements("_thnn_fused_lstm_cell")
def _lstm_cell(
    call: Call, of_x: Tensor, of_h: Tensor, c: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> Any:
    i, f, g, o = (_biased(of_x, x_bias) + _biased(of_h, h_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, torch.cat([i, f, g, o], 1)


@implements("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    call: Call, dh: Tensor | None, dc: Tensor | None, c: Tensor, new_c: Tensor, gates: Tensor, has_bias: bool
) -> Any:
    (i, f, g, o), squashed = widened(gates).chunk(4, 1), widened(new_c).tanh()
    dh, dc = (torch.zeros_like(squashed) if each is None else each for each in (dh, dc))
    total = dh * o * (1 - squashed.square()) + dc
    parts = total * g * i * (1 - i), total * c * f * (1 - f), total * i * (1 - g * g), dh * squashed * o * (1 - o)
    return (dgates := torch.cat(parts, 1)), total * f, dgates.sum(0)


@implements("_thnn_fused_gru_cell")
def _gru_cell(
    call: Call, of_x: Tensor, of_h: Tensor, h: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> Any:
    (xr, xz, xn), (hr, hz, hn) = _biased(of_x, x_bias).chunk(3, 1), _biased(of_h, h_bias).chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return n + z * (h - n), torch.cat([r, z, n, widened(h), hn], 1)


@implements("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(call: Call, dh: Tensor, kept: Tensor, has_bias: bool) -> Any:
    r, z, n, h, hn = widened(kept).chunk(5, 1)
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * hn * r * (1 - r), dh * (h - n) * z * (1 - z)
    of_x, of_h = torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1)
    return of_x, of_h, dh * z, of_x.sum(0), of_h.sum(0)


def replacement(runtime: object, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Of an operator whose host code asks cuDNN questions before it reaches any other that we replace."""
    family, _, form = name.removeprefix("aten::").partition(".")
    if family in private.RNN_MODES:
        return partial(_recurrent, original, private.RNN_MODES.index(family), form == "data")
    return {"_cudnn_rnn_flatten_weight": _flatten, "_use_cudnn_ctc_loss": lambda *_: False}[family]


def _recurrent(original: Callable[..., Any], mode: int, is_packed: bool, keys: Any, args: Any, kwargs: Any) -> Any:
    x, *rest = args
    batch_sizes = rest.pop(0).tolist() if is_packed else []
    state, weights, _has_biases, layers, dropout, is_training, is_bidirectional, *batch_first = rest
    if not (torch.backends.cudnn.enabled and x.is_floating_point() and x.numel()):
        return original(keys, *args, **kwargs)
    h, c = state if private.RNN_MODES[mode] == "lstm" else (state, None)
    if torch.is_autocast_enabled("cuda") and x.dtype != torch.float64:
        narrow = torch.get_autocast_dtype("cuda")
        x, h, c, *weights = (each if each is None else each.to(narrow) for each in (x, h, c, *weights))
    hidden = (h if c is None else c).shape[2]
    sizes = hidden, h.shape[2] * (h.shape[2] != hidden), layers
    settings = any(batch_first), dropout, is_training, is_bidirectional, batch_sizes, None
    stride = len(weights) // layers // (1 + is_bidirectional)
    with private.without_autocast():
        states = h.contiguous(), c if c is None else c.contiguous()
        results = aten._cudnn_rnn(x, weights, stride, x.new_empty(0), *states, mode, *sizes, *settings)
    return results[: 2 if c is None else 3]


def _flatten(keys: Any, args: Any, kwargs: Any) -> Tensor:
    """The weights become views of one buffer."""
    weights: list[Tensor] = args[0]
    flat = torch.cat([each.reshape(-1) for each in weights])
    for weight, part in zip(weights, flat.split([each.numel() for each in weights]), strict=True):
        weight.set_(part.view(weight.shape))
    return flat
