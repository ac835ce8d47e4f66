"""Real operators as the profiler records them, with times that the test chooses."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from pytest_opprof.count.steps import nest
from pytest_opprof.headroom.assessment import assess
from pytest_opprof.headroom.typical_step import typical_step
from pytest_opprof.model.headroom import Peaks
from pytest_opprof.record.torch_private.kineto_events import read_profile
from pytest_opprof.report.headroom_text import to_text
from pytest_opprof.report.roofline import roofline
from pytest_opprof.traces import labels
from pytest_opprof.traces.events import Event, Kind

# One FLOP or one byte in a nanosecond.
PEAKS = Peaks("as given", {"float32": 1e9, "bfloat16": 2e9}, {0: 1e9})
X = torch.ones(100, 100)
X_BYTES = 40_000
DOUBLE = X.double()
IDS = torch.zeros(3, dtype=torch.long)


def traced(step, **own_us):
    """One step. An operator spends 1 us itself, unless its name is given."""
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profiler:
        step()
    trace = read_profile(SimpleNamespace(profiler=profiler))

    def retime(node, at_ns):
        node.event.start_ns = at_ns
        at_ns += round(1000 * own_us.get(node.event.name.rpartition(":")[2], 1))
        for child in node.children:
            at_ns = retime(child, at_ns)
        node.event.dur_ns = at_ns - node.event.start_ns
        return at_ns

    at_ns = 0
    for root in nest(trace.events):
        at_ns = retime(root, at_ns)
    trace.events.append(Event(labels.STEP, Kind.STEP, 0, 0, at_ns + 1000 * own_us.get("after", 0)))
    return trace


def headroom(step, wall_us=None, peaks=PEAKS, **own_us):
    found = assess(typical_step(traced(step, **own_us)), peaks, wall_us)
    parts = [found.limit_us or 0, *(one.gain_us for one in found.places)]
    assert sum(parts) + sum(found.unmodelled_us.values()) == pytest.approx(found.time_us)
    return found


@pytest.mark.parametrize(
    ("step", "own_us", "limit_us", "bound"),
    [
        (lambda: X @ X, {"mm": 4000}, 2000, "compute"),
        (lambda: X[:1] @ X, {"mm": 100}, 40.8, "memory"),
        (lambda: X + X, {"add": 200}, 120, "memory"),
        (lambda: [X[0, :2].sin() for _ in range(5)], {"sin": 9}, 0.08, "overhead"),
    ],
)
def test_the_limit_and_what_bounds_it(step, own_us, limit_us, bound):
    found = headroom(step, **own_us)
    assert found.limit_us == pytest.approx(limit_us)
    assert found.places[0].bound == bound


@pytest.mark.parametrize(
    ("step", "size_bytes"),
    [
        (lambda: X.t()[3:].unsqueeze(0).contiguous, 0),
        (lambda: X.reshape(-1).contiguous().float(), 0),
        (lambda: X[:, :1] + X[:1], 800 + X_BYTES),
        (lambda: X > 0, X_BYTES * 1.25),
        (lambda: X.mul_(X), 2 * X_BYTES),
        (lambda: X.double(), 3 * X_BYTES),
        (lambda: X.sum(), X_BYTES),
        (lambda: X.softmax(0), 2 * X_BYTES),
        (lambda: torch.cat([X, X]), 4 * X_BYTES),
        (lambda: torch.zeros(100, 100), X_BYTES),
        (lambda: F.embedding(IDS, X), 3 * 400 + 24),
        (lambda: F.conv1d(X[None], X[:2, :, None]), X_BYTES + 800 + 800),
    ],
)
def test_bytes_moved(step, size_bytes):
    tasks = [task for call in typical_step(traced(step)).calls for task in call.tasks]
    assert sum(task.size_bytes for task in tasks) == size_bytes


def test_a_product_counts_in_the_dtype_that_it_ran_in():
    def step():
        with torch.autocast("cpu"):
            X @ X

    assert typical_step(traced(step)).dtypes == {"bfloat16"}


def test_causal_attention_needs_half_the_arithmetic():
    def flops(causal):
        q = X[None, None]
        step = traced(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=causal))
        return sum(task.flops for call in typical_step(step).calls for task in call.tasks)

    assert (flops(False), flops(True)) == (4_000_000, 2_000_000)


def test_small_data_is_held_against_the_cache():
    peaks = Peaks("", {}, {1000: 2e9, 10_000: 4e9, 1_000_000: 1e9})
    assert [peaks.bandwidth(size) for size in (1, 1000, 999_999, 10**9)] == [4e9, 4e9, 4e9, 1e9]
    assert headroom(X.sum, peaks=peaks, sum=50).limit_us == pytest.approx(10)


@pytest.mark.parametrize(("wall_us", "add_us"), [(None, 60), (60, 500)])
def test_a_step_that_beats_the_peaks_is_at_its_limit_and_says_so(wall_us, add_us):
    found = headroom(lambda: X + X, wall_us, add=add_us)
    assert (found.fraction, found.uncapped_fraction) == pytest.approx((1, 2))
    assert "2.0 times as fast as the peaks allow" in found.notes[0]


def test_the_profilers_cost_is_nothing_to_gain():
    found = headroom(lambda: X + X, wall_us=150, add=400)
    assert (found.limit_us, found.places[0].gain_us) == pytest.approx((120, 30))


def test_a_slower_moment_is_not_blamed_on_what_little_was_above_the_limit():
    found = headroom(lambda: X @ X, wall_us=3000, mm=2000, after=200)
    assert [place.op for place in found.places] == ["aten::matmul", "outside operators"]


def test_time_between_operators_is_a_place_unless_it_is_paused():
    trace = traced(lambda: X + X, add=200, after=900)
    first = assess(typical_step(trace), PEAKS).places[0]
    assert (first.op, first.bound, first.gain_us) == ("outside operators", "overhead", 900)
    trace.events.append(Event(labels.PAUSED, Kind.REGION, 0, 200_001, 899_000))
    assert [one.op for one in assess(typical_step(trace), PEAKS, 200).places] == ["aten::add"]


@pytest.mark.parametrize(
    ("step", "op", "name"),
    [
        (X.sort, "sort", "aten::sort"),
        (lambda: torch.fft.rfft(X), "fft_rfft", "aten::fft_rfft"),
        (lambda: DOUBLE.mm(DOUBLE), "mm", "aten::mm (float64)"),
    ],
)
def test_an_operator_with_no_model_is_listed_and_promises_no_gain(step, op, name):
    alone = headroom(step, **{op: 5000})
    assert (alone.limit_us, alone.fraction, alone.places) == (None, None, [])
    mixed = headroom(lambda: (step(), X + X), **{op: 5000, "add": 200})
    assert list(mixed.unmodelled_us) == [name]
    assert [place.op for place in mixed.places] == ["aten::add"]
    assert "needs at least 120 us" in to_text(mixed)
    assert f"no model for {name}" in to_text(mixed)


def test_the_plot_has_a_dot_for_products_and_for_memory_bound_operators():
    plot = roofline(headroom(lambda: (X @ X, X + X, X[0, :2].sin()), mm=1999, add=240, sin=50))
    dots = {dot.place.op: dot for dot in plot.dots}
    assert dots.keys() == {"aten::matmul", "aten::add"}
    assert dots["aten::matmul"].y == pytest.approx(plot.ceilings[0].y1, abs=0.5)
    assert (dots["aten::add"].x, "none") in plot.x_ticks
    assert all(0 <= at <= 100 for dot in plot.dots for at in (dot.x, dot.y))
    assert roofline(headroom(lambda: X + X, peaks=Peaks("", {}, {0: 1e9}), add=240)).dots


def optimizer(kind, **settings):
    weights = [torch.ones(4, requires_grad=True) for _ in range(8)]
    for one in weights:
        one.grad = torch.ones(4)
    return kind(weights, lr=0.1, **settings).step


def attention(dropout=0.0):
    q = X.view(4, 50, 50)
    return F.dropout((q @ q.mT / 8).masked_fill(q < 0, 0).softmax(-1), dropout) @ q


@pytest.mark.parametrize(
    ("build", "kinds"),
    [
        (lambda: optimizer(torch.optim.AdamW), ["optimizer"]),
        (lambda: optimizer(torch.optim.AdamW, foreach=True), ["optimizer"]),  # a loop, on the CPU
        (lambda: optimizer(torch.optim.AdamW, fused=True), []),
        (lambda: optimizer(torch.optim.RMSprop), []),  # has no fused form
        (lambda: attention, ["attention"]),
        (lambda: lambda: F.scaled_dot_product_attention(X[None], X[None], X[None]), []),
        (lambda: lambda: (X @ X).softmax(-1) @ X, []),
        (lambda: lambda: (X * 2 + X).relu(), ["elementwise"]),
        (lambda: lambda: (X * 2 + X).sum(0).relu(), []),
        (lambda: lambda: X.t().contiguous(), ["copies"]),
        (lambda: X.double, ["copies"]),
        (lambda: lambda: X.reshape(-1).float(), []),
        (lambda: lambda: [X[0, at].item() for at in range(8)], ["syncs"]),
        (lambda: lambda: [one.item() for one in X[0, :8]], ["syncs"]),
        (lambda: lambda: [row.sum().item() for row in X[:8]], []),  # the CPU does not wait
        (lambda: lambda: X.sum().item(), []),
    ],
)
def test_a_remedy_needs_its_evidence(build, kinds):
    found = headroom(build(), mul=100, add=100, div=100)
    assert [remedy.kind for remedy in found.remedies] == kinds


def test_attention_with_dropout_gains_nothing_on_the_cpu():
    assert "attention" not in [one.kind for one in headroom(lambda: attention(0.5)).remedies]


def test_remedies_are_ranked_by_time_with_their_gradients_and_slight_ones_left_out():
    weight = X.clone().requires_grad_()

    def step():
        weight.sin().exp().cos().sum().backward()
        X.t().contiguous()

    def kinds(**own_us):
        return [one.kind for one in headroom(step, **own_us).remedies]

    assert kinds(exp=300, contiguous=900) == ["copies", "elementwise"]
    assert kinds(exp=300, contiguous=900, ExpBackward0=900) == ["elementwise", "copies"]
    assert kinds(exp=30_000, contiguous=900) == ["elementwise"]
