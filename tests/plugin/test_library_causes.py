"""Causes inside an installed package, and in the caller of the operator that shows them."""

import re

import pytest

from pytest_opprof.causes.diagnosis import diagnose
from pytest_opprof.count.rows import per_step
from pytest_opprof.model.work import Row, Work

LIBRARY = """\
import os, fake_time, torch
import torch.nn.functional as F
PLANT = os.environ.get("PLANT")

def convolve(x, kernel):
    return F.conv2d(x, kernel)

def separable(x):
    return convolve(convolve(x, torch.ones(1, 1, 1, 9)), torch.ones(1, 1, 9, 1))

def blur(x):
    return convolve(x, torch.ones(1, 1, 9, 9)) if PLANT == "blur" else separable(x)

def attend(q):
    q, mask = q.view(1, 1, 256, 4), torch.ones(256, 256) > 0 if PLANT == "mask" else None
    return F.scaled_dot_product_attention(q, q, q, mask, is_causal=mask is None)

def added_tokens(model):
    fake_time.now_ns += 1000
    return [name for name, _ in model.named_modules()]

def encode(model):
    for _ in range(300 if PLANT == "python" else 1):
        added_tokens(model)

class Metric:
    def __init__(self):
        self.preds = []

    def update(self, x):
        kept = x.repeat(32, 1, 1, 1)
        self.preds = [*self.preds, kept] if PLANT == "leak" else []
"""
TEST = """
    import imaging

    def test_step(opprof):
        x, metric, model = torch.ones(1, 1, 32, 32), imaging.Metric(), torch.nn.ReLU()

        def wrapper():
            spend(100)
            imaging.blur(x), imaging.attend(x), imaging.encode(model), metric.update(x)

        opprof(wrapper)
"""


@pytest.fixture
def project(project, monkeypatch):
    (folder := project.path / "site-packages" / "imaging").mkdir(parents=True)
    (folder / "__init__.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder.parent)
    project.write(TEST)
    return project


def first_lines(run):
    return re.search(r"(?m)^regressed: .*\n.*\n.*", run.text)[0]


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (
            "blur",
            ["kernel 1x9 -> 9x9", "in blur at imaging/__init__.py:12", "py:6, from test_it.py:13"],
        ),
        ("mask", ["now gets a mask; is_causal True -> False", "imaging/__init__.py:16"]),
        (
            "python",
            ["added_tokens at imaging/__init__.py:18, called by encode", "from test_it.py:11"],
        ),
        ("leak", ["held by Metric.preds in imaging/__init__.py", "imaging/__init__.py:31"]),
    ],
)
def test_the_first_lines_name_the_place_in_the_library(project, plant, words):
    project.update()
    lines = first_lines(project.check(PLANT=plant))
    assert [word for word in words if word not in lines] == [], lines


def test_python_calls_are_exact_and_gated_only_on_request(project):
    before = project.update("--opprof-work-only").only["python_calls"]
    run = project.check("--opprof-work-only", PLANT="python")
    assert (run.ret, f"Python calls {before} -> {run.only['python_calls']}" in run.text) == (
        0,
        True,
    )
    assert (run.only["python_calls"] - before) % 299 == 0
    project.write(
        TEST.replace("opprof(wrapper)", "opprof.measure(wrapper, tolerance={'python_calls': 0})")
    )
    assert project.check("--opprof-work-only").only["verdict"] == "unchanged"
    result = project.check("--opprof-work-only", PLANT="python").only
    assert (result["metric"], result["culprits"][0]["op"]) == ("python_calls", "added_tokens")


def test_the_edited_function_is_named_and_its_diff_shown(project):
    source = """
        def product(x): return x @ x
        def untouched():
            "DOC"
            spend(1000)  # COMMENT
        def forward(x):
            untouched()
            return product(x[:, :] if "<b>" == "SMALL" else x[:8, :8])
        def test_step(opprof): opprof(forward, torch.ones(64, 64))
    """
    project.write(source)
    project.update()
    project.write(source.replace("SMALL", "<b>").replace("DOC", "doc").replace("COMMENT", ""))
    run = project.check("--opprof-markdown=out.md", runs=None)
    assert "edited: forward at test_it.py:12" in first_lines(run)
    assert [edit["function"] for edit in run.only["edits"]] == ["forward"]
    markdown = (project.path / "out.md").read_text()
    assert '+    return product(x[:, :] if "<b>" == "<b>" else' in markdown
    assert "| FLOPs | 524 kFLOP | 1.02 kFLOP | +51100% |" in markdown
    assert (
        "+    return product(x[:, :] if &#34;&lt;b&gt;"
        in (project.path / "reports/opprof.html").read_text()
    )
    project.update("--opprof-markdown=out.md")
    assert "**This update accepts:**" in (project.path / "out.md").read_text()


def test_what_made_the_deciding_count_grow_comes_first(project):
    project.write("""
        def test_step(opprof):
            model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
            optimizer = torch.optim.AdamW(model.parameters(), fused=bool(setting("NEW", 0)))
            for _ in opprof.steps():
                loss = model(torch.ones(8)).sum()
                loss.backward()
                optimizer.step()
                if setting("NEW", 0): loss.item(), loss.item()
    """)
    project.update("--opprof-work-only")
    run = project.check("--opprof-work-only", NEW=1)
    first = run.only["culprits"][0]
    assert (run.only["metric"], first["op"], first["source"]) == (
        "syncs",
        "aten::item",
        "test_it.py:13",
    )
    assert "no_grad" not in run.text


def test_a_comprehension_is_no_change_of_caller(project):
    project.write("""
        def step(x):
            return [x[n].item() for n in range(4 * int(setting("MORE", 0)))], x.neg()
        def test_step(opprof): opprof(step, torch.ones(4))
    """)
    project.update("--opprof-work-only")
    result = project.check("--opprof-work-only", MORE=1).only
    assert (result["causes"], result["culprits"][0]["path"]) == ([], ["step at test_it.py:7"])


def test_a_stalled_step_and_a_slow_profiler_blame_no_operator():
    def work(conv_us, copy_us, profiled_us):
        tables = [[Row("conv", 1, us), Row("copy", 1 + (copy_us > 100), copy_us)] for us in conv_us]
        return Work({}, ops=per_step(tables), profiled_us=profiled_us)

    old = work([7000, 7100, 7050], 100, 8000).scaled_to(8000)
    new = work([14_100, 95_000, 88_000], 6200, 22_000).scaled_to(11_000)
    (culprit,) = diagnose(old, new, "time_us", 3000).culprits
    assert (culprit.row.name, culprit.clear_delta_us) == ("copy", 3000)
