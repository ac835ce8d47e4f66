"""Ascend NPUs. torch_npu has a profiler of its own, which gives files and swallows its errors."""

from __future__ import annotations

import importlib
import inspect
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytest_opprof.record.devices.accelerator import Accelerator
from pytest_opprof.record.plan import Unmeasurable
from pytest_opprof.traces.events import Trace
from pytest_opprof.traces.readers import BadTrace, read_trace

_WORK_PATH = "ASCEND_WORK_PATH"


class Ascend(Accelerator):
    @property
    def _library(self) -> Any:
        return importlib.import_module("torch_npu.profiler")

    @property
    def activities(self) -> list[Any]:
        return [self._library.ProfilerActivity.CPU, self._library.ProfilerActivity.NPU]

    @contextmanager
    def profile(
        self, schedule: Mapping[str, int], options: Mapping[str, Any], ready: Callable[[Any], None]
    ) -> Iterator[Any]:
        library = self._library
        if unknown := set(options) - set(inspect.signature(library.profile).parameters):
            raise Unmeasurable(f"torch_npu's profiler has no option {', '.join(sorted(unknown))}")
        with (
            _private_work_path(),
            _keeping_start_method(),
            library.profile(
                activities=self.activities,
                schedule=library.schedule(**schedule),
                **{**options, "on_trace_ready": ready},
            ) as profile,
        ):
            yield profile

    def read(self, profile: Any) -> Trace:
        with tempfile.TemporaryDirectory(prefix="opprof-") as folder:
            path = Path(folder, "trace_view.json")
            profile.export_chrome_trace(str(path))
            try:
                return read_trace(path)
            except BadTrace as error:
                why = str(error).removeprefix(f"{path}: ") if path.exists() else "it wrote no file"
                raise Unmeasurable(
                    f"torch_npu's profiler failed ({why}); run with -s to see its messages"
                ) from None


@contextmanager
def _private_work_path() -> Iterator[None]:
    """Raw data would land in the working directory. A user's own handler or path still wins."""
    if _WORK_PATH in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="opprof-", ignore_cleanup_errors=True) as folder:
        os.environ[_WORK_PATH] = folder
        try:
            yield
        finally:
            del os.environ[_WORK_PATH]


@contextmanager
def _keeping_start_method() -> Iterator[None]:
    """Its parser forces "fork" on the whole process."""
    before = multiprocessing.get_start_method(allow_none=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(before, force=True)
