"""A stand-in for torch_npu.profiler 2.14: its signatures, its one output, its swallowed errors."""

import contextlib
import enum
import json
import multiprocessing
import os
import sys
import types
from pathlib import Path

import torch
from torch.profiler import profiler as torch_profiler
from trace_samples import flow, process, x

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
seen_options = []


def schedule(wait, active, warmup=0, repeat=0, skip_first=0, skip_first_wait=0):
    return torch_profiler.schedule(
        wait=wait, warmup=warmup, active=active, repeat=repeat, skip_first=skip_first
    )


class profile:
    def __init__(
        self,
        *,
        activities=None,
        schedule=None,
        on_trace_ready=None,
        record_shapes=False,
        profile_memory=False,
        with_stack=False,
        with_flops=False,
        with_modules=False,
        experimental_config=None,
        execution_trace_observer=None,
        custom_trace_id_callback=None,
        use_cuda=None,
    ):
        assert activities == list(ProfilerActivity)
        seen_options.append(experimental_config)
        self._host = torch_profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU],
            schedule=schedule,
            on_trace_ready=lambda _: on_trace_ready(self),
        )

    def __enter__(self):
        Path(os.environ.get("ASCEND_WORK_PATH", "."), "raw_ascend_pt").mkdir(exist_ok=True)
        self._host.start()
        return self

    def __exit__(self, *exc_info):
        self._host.stop()

    def step(self):
        with contextlib.suppress(Exception):
            self._host.step()

    def export_chrome_trace(self, output_path):
        multiprocessing.set_start_method("fork", force=True)
        text, fault = json.dumps(list(self._rows())), os.environ.get("FAULT")
        if fault != "no file":
            Path(output_path).write_text(text[:-1] if fault == "no bracket" else text)

    def _rows(self):
        def stamp(time_ns):
            return f"{time_ns // 1000}.{time_ns % 1000:03d}"

        events = self._host.profiler.kineto_results.events()
        free_ns = max(event.start_ns() + event.duration_ns() for event in events)
        to_lose = 3  # the first that it records, for which it writes no flow either
        for number, event in enumerate(sorted(events, key=lambda one: one.start_ns())):
            ts, name = stamp(event.start_ns()), event.name()
            is_launch = name.startswith("fake launch")
            yield x("aten::mm" if is_launch else name, "cpu_op", ts, event.duration_ns() / 1000)
            to_lose -= is_launch
            if is_launch and to_lose < 0 and os.environ.get("FAULT") != "no kernels":
                time_us, start = float(name.split()[2]), stamp(free_ns)
                yield x("MatMul", None, start, time_us, pid=8, tid=2, **{"Task Type": "AI_CORE"})
                yield from flow("async_npu", number, (100, 100, ts), (8, 2, start))
                free_ns += round(time_us * 1000) + 5000
        yield from (process(100, "Python"), process(8, "Ascend Hardware"))


def install(patch):
    patch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
    patch.setitem(sys.modules, "torch_npu.profiler", sys.modules[__name__])
    if os.environ.get("FAULT") == "transfer_to_npu":
        patch.setitem(sys.modules, "torch_npu.contrib.transfer_to_npu", types.ModuleType("port"))
        for name, function in vars(torch.npu).items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(torch.profiler, "profile", profile)
        patch.setattr(torch.profiler, "schedule", schedule)
        patch.setattr(torch.profiler.ProfilerActivity, "CPU", ProfilerActivity.CPU)
