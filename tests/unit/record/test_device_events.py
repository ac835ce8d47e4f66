"""What devices report, as their sources describe it."""

import _thread
import importlib.util
import sys
import time
import types

import pytest
from trace_samples import launched, save, x

from pytest_opprof.count.counting import count_work
from pytest_opprof.count.imported import count_trace
from pytest_opprof.judge.evidence import Rules
from pytest_opprof.judge.work_gate import compare_work
from pytest_opprof.record.explain.call_sites import _Marker
from pytest_opprof.record.explain.user_code import UserCode
from pytest_opprof.record.torch_private.kineto_events import _kind
from pytest_opprof.traces.events import Allocation, Event, Kind, Lane, Trace
from pytest_opprof.traces.readers import read_trace
from pytest_opprof.traces.sites import Site

MIB = 1 << 20


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Command Buffer Full", Kind.OTHER),
        ("Lazy Function Loading", Kind.OTHER),
        ("INVALID", Kind.LAUNCH),
        ("zeCommandListAppendLaunchKernel", Kind.LAUNCH),
        ("cuLaunchKernel", Kind.LAUNCH),
        ("custom_function", Kind.OP),
    ],
)
def test_host_events_of_a_torch_that_gives_no_category(name, kind):
    assert _kind(types.SimpleNamespace(is_user_annotation=bool), name, on_device=False) is kind


def test_an_operator_on_a_thread_with_no_python_caller(tmp_path):
    marker, seen, done = _Marker(UserCode(tmp_path)), [], _thread.allocate_lock()
    done.acquire()
    call = (lambda: (seen.append(1), done.release()), (), ())
    _thread.start_new_thread(marker.__torch_dispatch__, call)
    assert done.acquire(timeout=10)
    assert (seen, list(marker.sites)) == ([1], [Site("", "", "")])


def test_a_region_holds_the_backward_pass_of_another_thread(tmp_path):
    launch, kernel = launched("gemm", 25, 200, 62, 1)
    rows = [
        x("ProfilerStep#0", "user_annotation", 0, 100),
        x("backward", "user_annotation", 10, 80),
        x("autograd::engine::evaluate_function: MmBackward0", "cpu_op", 20, 30, tid=101),
        *(launch | {"tid": 101}, kernel),
    ]
    trace = read_trace(save(tmp_path / "trace", rows))
    (region,) = count_work([trace], has_kernels=True, has_memory=False).work.regions
    assert region.time_us == 62


@pytest.mark.parametrize(
    ("sizes_mib", "grown"), [([2.9] * 4, False), ([2] * 5, True), ([4] * 4, True)]
)
def test_cuda_may_hand_over_a_larger_block_than_was_asked_for(sizes_mib, grown):
    def work(sizes_mib):
        blocks = [Allocation(n, int(size * MIB), 0, True, n) for n, size in enumerate(sizes_mib, 1)]
        blocks += [Allocation(50, -one.size_bytes, 0, True, one.address) for one in blocks]
        step = Event("ProfilerStep#0", Kind.STEP, 0, 0, 100)
        trace = Trace([Lane("host", "thread")], [step], blocks, "cuda")
        return count_work([trace], has_kernels=False, has_memory=True).work

    assert bool(compare_work(work([2] * 4), work(sizes_mib), Rules())) == grown


def test_windows_cpu_clock_is_too_coarse_to_be_read(monkeypatch):
    spec = importlib.util.find_spec("pytest_opprof.record.clock")
    module = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        spec.loader.exec_module(module)
    assert module.Clock.thread_ns is time.perf_counter_ns


@pytest.mark.parametrize("path", ["cuda/h100_bert_small.json.gz", "rocm/mi300_bert_small.json.gz"])
def test_bert_has_as_many_syncs_on_either_vendors_gpu(real_traces, path):
    assert count_trace(read_trace(real_traces / path))[0].work.median("syncs") == 2
