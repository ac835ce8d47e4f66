"""What the processes that a step starts have spent their time on."""

import os
import subprocess
import sys
from pathlib import Path

from torch.utils.data import DataLoader

from pytest_opprof.causes.child_processes import describe_children
from pytest_opprof.model.work import Row, Work
from pytest_opprof.record.explain.children import profile_children
from pytest_opprof.record.explain.user_code import UserCode
from pytest_opprof.record.stepper import CallStepper


def profile(step, root):
    steps = profile_children(CallStepper(step), UserCode(root))
    try:
        next(steps)
    except StopIteration as end:
        return {row.name: row.source for row in end.value.functions}


def test_a_childs_imports_have_their_lines_and_its_own_sitecustomize_runs(tmp_path, monkeypatch):
    (tmp_path / "library.py").write_text("import builtins\nimport wave\nbuiltins.CUSTOMISED")
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.CUSTOMISED = 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-c", "import library"]
    assert (
        profile(lambda: subprocess.check_call(command), tmp_path)["import wave"] == "library.py:2"
    )
    assert os.environ["PYTHONPATH"] == str(tmp_path)


class Numbers:
    def __len__(self):
        return 2

    def __getitem__(self, number):
        return number


def test_a_loaders_workers_are_profiled():
    loader = DataLoader(Numbers(), num_workers=1)
    assert "Numbers.__getitem__" in profile(lambda: list(loader), Path(__file__).parent)


def test_new_and_slower_imports_and_the_innermost_slower_function_are_named():
    def work(**times_us):
        rows = [Row(n.replace("_", " "), 1, us, source="a.py:1") for n, us in times_us.items()]
        return Work({}, children=rows)

    old = work(import_torch=1000, import_own=10, outer=120, inner=100, other=300)
    new = work(import_torch=1300, import_own=90, import_big=60, outer=220, inner=200, other=310)
    assert list(describe_children(old, new, 200)) == [
        "in a child process, `import big` at a.py:1 is new, and takes 60 us",
        "in a child process, `import own` takes 90 us, was 10 us",
        "in worker processes, inner at a.py:1 takes 200 us, was 100 us",
    ]
