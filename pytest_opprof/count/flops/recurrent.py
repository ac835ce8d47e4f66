"""Recurrent layers: every token meets every weight matrix once.

That holds for any cell type, depth, direction and projection, packed or not, and needs no scalars.
"""

from __future__ import annotations

from math import prod
from typing import Any

from pytest_opprof.count.flops.arguments import Formula, Shape, expect


def _through(source: Shape, weights: list[Shape], *_: Any) -> int:
    matrices = [weight for weight in weights if len(weight) == 2]
    expect(len(matrices) >= 2 and source[-1] == matrices[0][1])
    return 2 * prod(source[:-1]) * sum(map(prod, matrices))


def _network(source: Shape, *rest: Any) -> int:
    # The packed overload has its batch sizes in front of the state and the weights.
    return _through(source, rest[2] if isinstance(rest[2], list) else rest[1])


def _cell(source: Shape, _state: Any, on_input: Shape, on_state: Shape, *_: Any) -> int:
    return _through(source, [on_input, on_state])


def _mkldnn_layer(source: Shape, on_input: Shape, on_state: Shape, *_: Any) -> int:
    # The next two are the biases, or these two again when there are none.
    return _through(source, [on_input, on_state])


def _gpu_backward(source: Shape, weights: list[Shape], *rest: Any) -> int:
    # The data's gradient is always computed, the weights' only on request.
    wanted: list[bool] = rest[-1]
    return _through(source, weights) * (1 + wanted[3])


_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")

FORMULAS: dict[str, Formula] = {
    **{f"aten::{kind}": _network for kind in _KINDS},
    **{f"aten::{kind}_cell": _cell for kind in _KINDS},
    "aten::mkldnn_rnn_layer": _mkldnn_layer,
    "aten::mkldnn_rnn_layer_backward": lambda *args: 2 * _mkldnn_layer(*args),
    "aten::_cudnn_rnn": _through,
    "aten::_cudnn_rnn_backward": _gpu_backward,
    "aten::miopen_rnn": _through,
    "aten::miopen_rnn_backward": _gpu_backward,
    "aten::_lstm_mps": _network,
    "aten::lstm_mps_backward": lambda *args: 2 * _through(args[5], args[8]),
}
