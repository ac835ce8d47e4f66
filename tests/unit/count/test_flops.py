"""FLOPs of live profiles, and of hand-built events for GPU operators, against hand formulas."""

import os
import subprocess
import sys

os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import warnings
from typing import Sequence  # noqa: UP035 - torch 2.6 infers schemas from this one only

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_opprof.count.flops import Flops, FormulaError, count_flops, register_flops, registry
from pytest_opprof.count.steps import Node, nest
from pytest_opprof.record.torch_private.dispatch import visible_custom_ops
from pytest_opprof.record.torch_private.kineto_events import read_profile
from pytest_opprof.traces.events import Event, Inputs, Kind

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _forget_formulas():
    before = dict(registry.REGISTERED)
    yield
    registry.REGISTERED.clear()
    registry.REGISTERED.update(before)


def t(*shape):
    return torch.randn(shape)


def g(*shape):
    return torch.randn(shape, requires_grad=True)


def record(step, shapes=True):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with (
        visible_custom_ops(),
        torch.profiler.profile(activities=activities, record_shapes=shapes) as profile,
    ):
        step()
    return label("step", *nest(read_profile(profile).events))


def live(step):
    return count_flops(record(step))


def trained(step):
    return live(lambda: step().sum().backward())


def names(node):
    return {each.event.name for each in node.walk()}


def label(name, *children, kind=Kind.REGION):
    return Node(Event(name, kind, 0, 0, 1), list(children))


def op(name, *args, children=()):
    """An operator's event. A tuple stands for a tensor, and a list of them for a tensor list."""
    inputs = Inputs([], [], [])
    for arg in args:
        if isinstance(arg, tuple):
            row = list(arg), "float", None
        elif isinstance(arg, list) and isinstance(arg[0], tuple):
            row = [list(shape) for shape in arg], "TensorList", None
        else:
            row = [], "" if arg is None else "Scalar", arg
        for column, value in zip((inputs.shapes, inputs.dtypes, inputs.scalars), row, strict=True):
            column.append(value)
    return Node(Event(name, Kind.OP, 0, 0, 1, inputs=inputs if args else None), list(children))


def by_schema(name, **given):
    """An event with its arguments where torch's schema puts them."""
    namespace, short = name.split("::")
    short, _, overload = short.partition(".")
    packet = getattr(getattr(torch.ops, namespace), short, None)
    if packet is None:
        pytest.skip(f"this torch has no {name}")
    schema = getattr(packet, overload or "default")._schema
    return op(f"{namespace}::{short}", *(given.get(arg.name) for arg in schema.arguments))


# Matrix products

MM = 2 * 3 * 4 * 5
PRODUCTS = {
    "mm": (lambda: torch.mm(t(3, 4), t(4, 5)), MM),
    "mm out": (lambda: torch.mm(t(3, 4), t(4, 5), out=t(3, 5)), MM),
    "mm empty": (lambda: torch.mm(t(0, 4), t(4, 5)), 0),
    "addmm": (lambda: torch.addmm(t(5), t(3, 4), t(4, 5)), MM),
    "addmm_": (lambda: t(3, 5).addmm_(t(3, 4), t(4, 5)), MM),
    "activation": (lambda: torch._addmm_activation(t(5), t(3, 4), t(4, 5)), MM),
    "bmm": (lambda: torch.bmm(t(2, 3, 4), t(2, 4, 5)), 2 * MM),
    "bmm strided": (lambda: t(2, 30, 80)[..., ::2] @ t(2, 40, 50), 2000 * MM),
    "baddbmm": (lambda: torch.baddbmm(t(5), t(2, 3, 4), t(2, 4, 5)), 2 * MM),
    "baddbmm_": (lambda: t(2, 3, 5).baddbmm_(t(2, 3, 4), t(2, 4, 5)), 2 * MM),
    "addbmm": (lambda: torch.addbmm(t(3, 5), t(2, 3, 4), t(2, 4, 5)), 2 * MM),
    "mv": (lambda: torch.mv(t(3, 4), t(4)), 24),
    "addmv": (lambda: torch.addmv(t(3), t(3, 4), t(4)), 24),
    "dot": (lambda: torch.dot(t(7), t(7)), 14),
    "vdot": (lambda: torch.vdot(t(7), t(7)), 14),
    "linear": (lambda: F.linear(t(2, 3, 4), t(5, 4), t(5)), 2 * MM),
    "broadcast": (lambda: t(2, 1, 3, 4) @ t(6, 4, 5), 12 * MM),
    "vector first": (lambda: t(4) @ t(3, 4, 5), MM),
    "einsum": (lambda: torch.einsum("bij,bjk->bik", t(2, 3, 4), t(2, 4, 5)), 2 * MM),
    "tensordot": (lambda: torch.tensordot(t(3, 2, 2), t(2, 2, 5)), MM),
    "bilinear": (lambda: F.bilinear(t(2, 3), t(2, 4), t(5, 3, 4)), 2 * MM + 2 * 2 * 5 * 4),
    "int": (lambda: torch._int_mm(t(32, 8).char(), t(8, 8).char()), 2 * 32 * 8 * 8),
    "vmap": (lambda: torch.vmap(torch.mm)(t(2, 3, 4), t(2, 4, 5)), 2 * MM),
    "element-wise": (lambda: F.layer_norm((t(4, 4) + 1).mul(2).softmax(0), [4]).norm(), 0),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_products(case):
    step, flops = PRODUCTS[case]
    step()  # a first call may run torch's own lazy set-up
    assert live(step) == Flops(flops)


def test_backward_counts_only_the_gradients_asked_for():
    assert trained(lambda: F.linear(g(3, 4), g(5, 4), g(5))) == Flops(3 * MM)
    assert trained(lambda: F.linear(t(3, 4), g(5, 4), g(5))) == Flops(2 * MM)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("context", [lambda: torch.autocast("cpu"), Passing])
def test_redispatched_operators_count_once(context):
    with context():
        assert live(lambda: torch.mm(t(3, 4), t(4, 5))) == Flops(MM)
        assert live(lambda: F.conv2d(t(1, 2, 5, 5), t(4, 2, 3, 3))) == Flops(2 * 72 * 9)


# Convolutions

CONVOLUTIONS = {
    "1d": (nn.Conv1d(4, 6, 3, padding=2), (2, 4, 9)),
    "2d": (nn.Conv2d(4, 6, (3, 2)), (2, 4, 9, 8)),
    "3d": (nn.Conv3d(2, 4, 3, stride=(1, 2, 3)), (2, 2, 5, 6, 7)),
    "grouped": (nn.Conv2d(8, 8, 3, groups=4), (2, 8, 5, 5)),
    "depthwise": (nn.Conv2d(4, 8, 3, groups=4), (2, 4, 5, 5)),
    "strided, dilated": (nn.Conv2d(4, 6, 3, stride=2, dilation=2, padding=1), (2, 4, 12, 11)),
    "same": (nn.Conv2d(4, 6, (2, 3), padding="same"), (2, 4, 8, 8)),
    "valid": (nn.Conv2d(4, 6, 3, padding="valid"), (2, 4, 8, 8)),
    "reflected": (nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 8, 8)),
    "unbatched": (nn.Conv2d(4, 6, 3), (4, 8, 8)),
    "transposed 1d": (nn.ConvTranspose1d(4, 6, 3, stride=2), (4, 8)),
    "transposed 2d": (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 5, 5)),
    "transposed 3d": (nn.ConvTranspose3d(2, 3, 2, stride=2), (2, 2, 3, 3, 3)),
}


@pytest.mark.parametrize("mkldnn", [True, False])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions(case, mkldnn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", mkldnn)
    layer, shape = CONVOLUTIONS[case]
    elements = (t(*shape) if layer.transposed else layer(t(*shape))).numel()
    forward = 2 * elements * layer.weight[0].numel()
    assert live(lambda: layer(t(*shape))) == Flops(forward)
    assert trained(lambda: layer(t(*shape))) == Flops(2 * forward)
    assert trained(lambda: layer(g(*shape))) == Flops(3 * forward)


# Attention

Q, K = (2, 4, 8, 16), (2, 4, 6, 16)
ATTENTION = 2 * 2 * 4 * 8 * 6 * (16 + 16)


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_attention_is_the_same_on_every_backend(backend, causal, key_heads):
    def step():
        q, k, v = g(*Q), g(2, key_heads, 6, 16), g(2, key_heads, 6, 16)
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=key_heads < 4)

    with sdpa_kernel(backend):
        try:
            with warnings.catch_warnings(action="ignore"):
                step()
        except RuntimeError:
            pytest.skip("this torch has no grouped queries in that backend")
        assert live(step) == Flops(ATTENTION)
        assert trained(step) == Flops(3 * ATTENTION)


def test_eager_attention_counts_the_same():
    assert trained(lambda: (g(*Q) @ g(*K).mT).softmax(-1) @ g(*K)) == Flops(3 * ATTENTION)


def test_attention_with_a_narrower_value():
    found = live(lambda: F.scaled_dot_product_attention(t(8, 16), t(6, 16), t(6, 4)))
    assert found == Flops(2 * 8 * 6 * (16 + 4))


MULTI_HEAD = 4 * 2 * 16 * 16 * 16 + 2 * 2 * 2 * 8 * 8 * 16
ENCODER = MULTI_HEAD + 2 * 2 * 16 * 16 * 32


@pytest.mark.parametrize("fast", [True, False])
def test_transformer_layers(fast):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).train(not fast)
    x = t(2, 8, 16)
    with torch.no_grad():
        whole, attention = record(lambda: layer(x)), record(lambda: layer.self_attn(x, x, x))
    assert ("aten::_transformer_encoder_layer_fwd" in names(whole)) == fast
    assert ("aten::_native_multi_head_attention" in names(attention)) == fast
    assert count_flops(whole) == Flops(ENCODER)
    assert count_flops(attention) == Flops(MULTI_HEAD)


def test_transformer_layer_backward():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    assert trained(lambda: layer(g(2, 8, 16))) == Flops(3 * ENCODER)


def test_nested_tensors_are_counted_through_the_inner_operators():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    padding = torch.arange(8) >= torch.tensor([[5], [8]])
    with torch.no_grad():
        found = live(lambda: encoder.eval()(t(2, 8, 16), src_key_padding_mask=padding))
    assert found == Flops(2 * 13 * (4 * 16 * 16 + 2 * 16 * 32) + 2 * 2 * 2 * 8 * 8 * 16)


# Recurrent layers: 5 features in and 7 hidden

RECURRENT = {
    "lstm": (nn.LSTM(5, 7), 4 * 7 * (5 + 7)),
    "no bias": (nn.LSTM(5, 7, bias=False, batch_first=True), 4 * 7 * (5 + 7)),
    "deep": (nn.LSTM(5, 7, 2, bidirectional=True), 2 * 4 * 7 * (5 + 7 + 14 + 7)),
    "projected": (nn.LSTM(5, 7, proj_size=3), 4 * 7 * (5 + 3) + 7 * 3),
    "gru": (nn.GRU(5, 7, 2), 3 * 7 * (5 + 7 + 7 + 7)),
    "tanh": (nn.RNN(5, 7), 7 * (5 + 7)),
    "relu": (nn.RNN(5, 7, nonlinearity="relu"), 7 * (5 + 7)),
}


@pytest.mark.parametrize("mkldnn", [True, False])
@pytest.mark.parametrize("case", RECURRENT)
def test_recurrent_layers(case, mkldnn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", mkldnn)
    layer, per_token = RECURRENT[case]
    packed = nn.utils.rnn.pack_sequence([t(4, 5), t(1, 5)])
    assert live(lambda: layer(t(3, 2, 5))) == Flops(2 * 6 * per_token)
    assert live(lambda: layer(packed)) == Flops(2 * 5 * per_token)
    # The first state needs no gradient, which only the unfused path takes advantage of.
    found = trained(lambda: layer(g(12, 12, 5))[0])
    assert found.total == pytest.approx(3 * 2 * 144 * per_token, rel=0.03)
    assert not found.uncounted


@pytest.mark.parametrize(("cell", "gates"), [(nn.LSTMCell, 4), (nn.GRUCell, 3), (nn.RNNCell, 1)])
def test_cells(cell, gates):
    assert live(lambda: cell(5, 7)(t(2, 5))) == Flops(2 * 2 * gates * 7 * (5 + 7))


# Operators that need a GPU or a compiler, laid out by their schemas

HEADS_FIRST = {"query": Q, "key": K, "value": K}
TOKENS_FIRST = {"query": (2, 8, 4, 16), "key": (2, 6, 2, 16), "value": (2, 6, 2, 16)}
LSTM_WEIGHTS = [(28, 5), (28, 7), (28,), (28,)]
LSTM = {"input": (3, 2, 5), "weight": LSTM_WEIGHTS, "params": LSTM_WEIGHTS, "has_biases": True}
LSTM_FLOPS = 2 * 6 * 28 * 12
IMAGE, FILTER = (2, 4, 9, 9), (6, 4, 3, 3)
CONV = {"self": IMAGE, "X": IMAGE, "weight": FILTER, "W": FILTER, "other": (2, 6, 3, 3)}
CONV |= {"stride": [3, 3], "padding": [1, 1], "dilation": [2, 2]}
LINEAR = {"self": (3, 4), "X": (3, 4), "weight": (5, 4), "W": (5, 4), "other": (3, 5)}
SDPA = "aten::_scaled_dot_product"
BY_SCHEMA = [
    *(
        (f"{SDPA}_{backend}{end}", HEADS_FIRST, times * ATTENTION)
        for backend in (
            "flash_attention",
            "efficient_attention",
            "cudnn_attention",
            "fused_attention_overrideable",
        )
        for end, times in (("", 1), ("_backward", 2))
    ),
    *(
        (f"aten::_{kernel}_attention_{way}", given, times * ATTENTION)
        for kernel, given in (
            ("flash", TOKENS_FIRST),
            ("efficient", TOKENS_FIRST),
            ("cudnn", HEADS_FIRST),
        )
        for way, times in (("forward", 1), ("backward", 2))
    ),
    ("aten::_cudnn_rnn", LSTM, LSTM_FLOPS),
    ("aten::_cudnn_rnn_backward", LSTM | {"output_mask": [True] * 4}, 2 * LSTM_FLOPS),
    ("aten::_cudnn_rnn_backward", LSTM | {"output_mask": [True] * 3 + [False]}, LSTM_FLOPS),
    ("aten::miopen_rnn", LSTM, LSTM_FLOPS),
    ("aten::miopen_rnn_backward", LSTM | {"output_mask": [True] * 4}, 2 * LSTM_FLOPS),
    ("aten::_lstm_mps", LSTM, LSTM_FLOPS),
    ("aten::lstm_mps_backward", LSTM, 2 * LSTM_FLOPS),
    *(
        (f"aten::{library}_convolution{end}", CONV, 2 * 216 * 2 * positions)
        for library in ("cudnn", "miopen")
        for end, positions in (("", 9), ("_relu", 9), ("_add_relu", 9), ("_transpose", 81))
    ),
    ("aten::mkldnn_convolution", CONV, 2 * 216 * 2 * 9),
    ("mkldnn::_convolution_pointwise", CONV, 2 * 216 * 2 * 9),
    ("mkldnn::_convolution_pointwise.binary", CONV, 2 * 216 * 2 * 9),
    ("mkldnn::_convolution_pointwise_.binary", CONV, 2 * 216 * 2 * 9),
    ("mkldnn::_convolution_transpose_pointwise", CONV, 2 * 216 * 2 * 81),
    ("mkldnn::_linear_pointwise", LINEAR, MM),
    ("mkldnn::_linear_pointwise.binary", LINEAR, MM),
    ("mkl::_mkl_linear", {"X": (3, 4), "MKL_W": (999, 1), "ORI_W": (5, 4)}, MM),
    ("aten::linear_backward", LINEAR | {"output_mask": [False, True, True]}, MM),
    ("aten::matmul_backward", {"self": (3, 4), "other": (4, 5), "mask": [True, True]}, 2 * MM),
    ("aten::_scaled_mm", {"self": (3, 4), "mat2": (4, 5)}, MM),
    ("aten::_grouped_mm", {"self": (3, 4), "mat2": (2, 4, 5)}, MM),
    ("aten::_grouped_mm", {"self": (2, 3, 4), "mat2": (2, 4, 5)}, 2 * MM),
    ("aten::_foreach_mm", {"self": [(3, 4)] * 2, "mat2": [(4, 5)] * 2}, 2 * MM),
]


@pytest.mark.parametrize(("name", "given", "flops"), BY_SCHEMA, ids=[row[0] for row in BY_SCHEMA])
def test_by_schema(name, given, flops):
    assert count_flops(by_schema(name, **given)) == Flops(flops)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize("way", ["forward", "backward"])
def test_sequences_of_several_lengths_are_listed(kernel, way):
    name = f"aten::_{kernel}_attention_{way}"
    shapes = dict.fromkeys(("query", "key", "value"), (1, 14, 4, 16))
    node = by_schema(name, **shapes, cum_seq_q=(3,), cu_seqlens_q=(3,))
    assert count_flops(node) == Flops(0, {name})


# What is left uncounted


@torch.library.custom_op("opprof_flops::opaque", mutates_args=())
def opaque(
    x: torch.Tensor, more: Sequence[torch.Tensor], n: int, sizes: Sequence[int], s: str
) -> torch.Tensor:
    return x.clone()


@torch.library.custom_op("opprof_flops::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


UNCOUNTED = {
    "aten::fft_rfft": lambda: torch.fft.fftshift(torch.fft.rfft(t(8))),
    "aten::linalg_solve": lambda: torch.linalg.solve(torch.eye(4), t(4)),
    "aten::linalg_svd": lambda: torch.linalg.svd(t(4, 4)),
    "aten::cdist": lambda: torch.cdist(t(4, 4), t(4, 4)),
    "aten::matmul (sparse)": lambda: t(4, 4).to_sparse() @ t(4, 4),
    "aten::linear (sparse)": lambda: F.linear(t(4, 4), t(4, 4).to_sparse_csr()),
    "aten::_sparse_mm": lambda: torch.sparse.mm(t(4, 4).to_sparse(), t(4, 4)),
    "opprof_flops::opaque": lambda: opaque(t(4), [], 1, [], ""),
}


@pytest.mark.parametrize("name", UNCOUNTED)
def test_heavy_operators_are_listed_and_light_ones_are_not(name):
    assert live(lambda: (UNCOUNTED[name](), t(4, 4).T.contiguous().relu())) == Flops(0, {name})


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        ("quantized::linear_dynamic", True),
        ("aten::_weight_int8pack_mm", True),
        ("aten::quantized_lstm", True),
        ("aten::cudnn_convolution_backward", True),
        ("quantized::linear_prepack", False),
        ("quantized::add", False),
        ("aten::upsample_bilinear2d", False),
        ("aten::linalg_vector_norm", False),
        ("aten::_thnn_fused_lstm_cell_backward", False),
        ("aten::_cudnn_rnn_flatten_weight", False),
        ("c10d::allreduce_", False),
        ("torch::autograd::AccumulateGrad", False),
    ],
)
def test_listing_by_name(name, listed):
    assert count_flops(op(name)).uncounted == ({name} if listed else set())


def test_a_custom_operator_is_counted_through_what_it_calls():
    assert live(lambda: square(t(4, 4))) == Flops(128)


def test_a_backends_own_operator_inside_a_light_one_is_not_listed():
    assert count_flops(op("aten::to", children=[op("npu::npu_dtype_cast")])) == Flops()


def test_compiled_kernels_share_one_entry():
    expected = Flops(MM, {"torch.compile kernels"})
    mm = op("aten::mm", (3, 4), (4, 5))
    assert count_flops(label("## Call CompiledFxGraph f3ab ##", mm)) == expected
    for kernel in ("triton_poi_fused_add_0", "triton_poi_fused_add_relu_7", "cpp_fused_mul_1"):
        assert count_flops(label("step", mm, op(kernel))) == expected


def test_kernels_outside_an_operator_are_listed():
    launch = label("cuLaunchKernel", kind=Kind.LAUNCH)
    assert count_flops(label("step", op("aten::relu", children=[launch]))) == Flops()
    assert count_flops(label("step", launch)).uncounted == {"kernels launched outside an operator"}


def test_a_region_is_not_an_operator():
    assert count_flops(label("model::encoder", label("aten::mm"))) == Flops()


def test_without_shapes_the_outermost_operator_is_listed():
    step = record(lambda: F.linear(t(3, 4), t(5, 4)), shapes=False)
    assert count_flops(step) == Flops(0, {"aten::linear"})


def test_without_scalars_only_convolutions_are_lost():
    lstm = nn.LSTM(5, 7)

    def step():
        lstm(t(3, 2, 5))
        F.scaled_dot_product_attention(t(*Q), t(*K), t(*K))
        F.conv2d(t(*IMAGE), g(*FILTER)).sum().backward()

    root = record(step)
    for node in root.walk():
        if inputs := node.event.inputs:
            inputs.scalars = [None] * len(inputs.scalars)
    lost = {"aten::conv2d", "aten::convolution_backward"}
    assert count_flops(root) == Flops(LSTM_FLOPS + ATTENTION, lost)


@pytest.mark.parametrize("odd", [None, (), 3, [0.5], [(2, 2)]])
@pytest.mark.parametrize("count", [0, 1, 3, 11, 24])
def test_strange_inputs_are_listed(odd, count):
    for name in registry.BUILT_IN.keys() - {"aten::_foreach_mm"}:
        assert count_flops(op(name, *[odd] * count)) == Flops(0, {name})


def test_a_deep_tree():
    node = op("aten::mm", (3, 4), (4, 5))
    for _ in range(2 * sys.getrecursionlimit()):
        node = label("frame", node, kind=Kind.PYTHON)
    assert count_flops(node) == Flops(MM)


# The user's formulas


def test_what_a_formula_is_given():
    seen = []
    register_flops("opprof_flops::opaque", lambda *args: seen.append(args) or 41.6)
    assert live(lambda: opaque(t(2, 3), [t(4), t(5, 6)], 7, [8, 9], "text")) == Flops(42)
    has_lists = hasattr(torch._C._autograd._KinetoEvent, "structured_input_shapes")
    assert seen == [((2, 3), [(4,), (5, 6)] if has_lists else [], 7, [8, 9], None)]


def test_a_formula_covers_the_inner_operators():
    register_flops("opprof_flops::square", lambda x: x[0])
    assert live(lambda: square(t(4, 4))) == Flops(4)


def test_a_formula_overrides_ours_even_inside_another_operator():
    register_flops("aten::mm", lambda *_: 1)
    with torch.autocast("cpu"):
        assert live(lambda: F.linear(t(3, 4), t(5, 4))) == Flops(1)


def test_a_formula_for_a_light_operator_leaves_ours_in_place():
    register_flops("aten::empty", lambda *_: 0)
    assert live(lambda: F.conv2d(t(1, 2, 5, 5), t(4, 2, 3, 3))) == Flops(2 * 72 * 9)


@pytest.mark.parametrize("result", [-1, float("nan"), float("inf"), None, "1", True, (3,)])
def test_a_formula_must_return_a_count(result):
    register_flops("lib::op", lambda x: result)
    with pytest.raises(FormulaError, match=r"lib::op returned .*\(3, 4\)"):
        count_flops(op("lib::op", (3, 4)))


def test_a_formula_that_raises():
    register_flops("lib::op", lambda x: x[2])
    with pytest.raises(FormulaError, match=r"lib::op raised IndexError.*\(3, 4\)"):
        count_flops(op("lib::op", (3, 4)))


@pytest.mark.parametrize(
    ("name", "formula", "error", "message"),
    [
        (torch.mm, len, TypeError, "must be a name"),
        ("", len, ValueError, "is empty"),
        ("torch.ops.lib.op", len, ValueError, "as 'lib::op'"),
        ("lib::op.default", len, ValueError, "as 'lib::op'"),
        ("mm", len, ValueError, "as 'aten::mm'"),
        ("lib::op", 3, TypeError, "must be callable"),
    ],
)
def test_bad_registrations(name, formula, error, message):
    with pytest.raises(error, match=message):
        register_flops(name, formula)


def test_importing_is_cheap():
    code = (
        "import sys, pytest_opprof.count.flops\n"
        "assert not {'torch', 'numpy', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
