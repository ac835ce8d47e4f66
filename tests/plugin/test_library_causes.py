"""Causes inside an installed package, and in the caller of the operator that shows them."""

import re

import pytest

from pytest_opprof.causes.culprits import Culprit
from pytest_opprof.causes.diagnosis import diagnose
from pytest_opprof.count.rows import per_step
from pytest_opprof.judge.result import Result
from pytest_opprof.model.work import Count, Frame, Row, Work
from pytest_opprof.report.message import explanation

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
            ["kernel 1x9 -> 9x9", "blur at imaging/__init__.py:12 calls convolve"],
        ),
        (
            "mask",
            ["now gets a mask and has is_causal True -> False", "attend at imaging/__init__.py:15"],
        ),
        (
            "python",
            ["added_tokens at imaging/__init__.py:18", "300 times, up from 1, by encode"],
        ),
        ("leak", ["held by Metric.preds in imaging/__init__.py", "imaging/__init__.py:31"]),
    ],
)
@pytest.mark.slow(but_first_case=True)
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


@pytest.mark.slow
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
    assert "forward at test_it.py:12 was edited" in first_lines(run)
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
    assert result["causes"] == ["step at test_it.py:7 makes 4 more syncs"]
    assert result["culprits"][0]["path"] == ["step at test_it.py:7"]


def test_a_stalled_step_and_a_slow_profiler_blame_no_operator():
    def work(conv_us, copy_us, profiled_us):
        tables = [[Row("conv", 1, us), Row("copy", 1 + (copy_us > 100), copy_us)] for us in conv_us]
        return Work({}, ops=per_step(tables), profiled_us=profiled_us)

    old = work([7000, 7100, 7050], 100, 8000).scaled_to(8000)
    new = work([14_100, 95_000, 88_000], 6200, 22_000).scaled_to(11_000)
    (culprit,) = diagnose(old, new, "time_us", 3000).culprits
    assert (culprit.row.name, culprit.clear_delta_us) == ("copy", 3000)


def test_time_spread_over_a_tensor_subclass_and_its_helpers(project):
    project.write("""
        import fake_time

        def copy_labels(): fake_time.now_ns += 25_000
        def copy_spacing(): fake_time.now_ns += 25_000
        def copy_history(): fake_time.now_ns += 25_000
        def check_batch(): fake_time.now_ns += 25_000

        class Image(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                copy_labels(), copy_spacing(), copy_history(), check_batch()
                return super().__torch_function__(func, types, args, kwargs)

        def test_step(opprof):
            x = torch.ones(4).as_subclass(Image) if setting("NEW", 0) else torch.ones(4)
            opprof(lambda: (spend(100), x.neg().abs().sin()))
    """)
    project.update()
    result = project.check(NEW=1).only
    assert result["share_explained"] > 0.9
    place, kind = result["causes"]
    assert place.startswith("the time went into Python, in Image.__torch_function__ at test_it.py:")
    assert "pass through the __torch_function__ of Image" in kind


def test_a_slow_helper_is_traced_to_the_caller_that_passes_it_more(project):
    project.write("""
        import fake_time

        def tidy(size): fake_time.now_ns += 1000 * size
        def headers(): tidy(10), tidy(10), tidy(10)
        def body(size): tidy(size)

        def test_step(opprof):
            size = int(setting("SIZE", 10))
            opprof(lambda: (headers(), body(size), torch.ones(1)))
    """)
    project.update()
    place, caller = project.check(SIZE=1000).only["causes"]
    assert "in tidy at test_it.py:" in place
    assert caller.startswith("it is called as often as before, by body at test_it.py:")


def operator(name, way, calls=1, time_us=10, **fields):
    path = tuple(Frame(function, f"lib/{function}.py:7") for function in way.split())
    place = {"source": path[-1].source, "code": f"{name}(x)", "path": path}
    return Row(name, calls, time_us, **place, **fields)


def test_the_loop_that_took_the_time_comes_before_a_cheap_count():
    model = operator("mm", "generate model")
    loop = [operator(name, "generate process bias", 400, 200) for name in ("eq", "prod", "to")]
    others = [
        operator("item", "generate process bias prepare", 100, 20, syncs=100),
        operator("where", "generate pick", 1, 250),  # the slowest single row is not in the loop
    ]
    found = diagnose(Work({}, ops=[model]), Work({}, ops=[model, *loop, *others]), "syncs", 1000)
    assert found.causes == [
        "bias at lib/bias.py:7 makes 1300 more operator calls, adding 620 us",
        "it is reached from generate at lib/generate.py:7",
        "prepare at lib/prepare.py:7 makes 100 more syncs",
    ]
    assert [culprit.row.name for culprit in found.culprits][-1] == "item"


@pytest.mark.parametrize(
    ("old_way", "added", "first"),
    [
        ("step score count", [], "score at lib/score.py:7 calls count"),
        ("step labels count", [], "score at lib/score.py:7 calls count"),
        ("step score count", [operator("outer", "step")], "step at lib/step.py:7 leads to count"),
    ],
    ids=["the same way", "another way was the costliest", "a caller has new operators"],
)
def test_the_caller_is_named_when_a_shared_helper_gets_more(old_way, added, first):
    kept = operator("neg", "step score")
    small = operator("bincount", old_way, 2, shape="[8]", allocated_bytes=64)
    large = operator("bincount", "step score count", 2, shape="[8000]", allocated_bytes=64_000)
    old, new = Work({}, ops=[kept, small]), Work({}, ops=[kept, large, *added])
    causes = diagnose(old, new, "allocated_bytes", 0).causes
    assert causes[0] == f"{first}, which now has more to do"
    assert causes[1].endswith("bincount [8] -> [8000]")


def test_a_cause_that_is_not_found_is_said_to_be():
    def work(function_us, *added):
        path = (Frame("step", "m.py:1"),)
        functions = [
            Row(name, 1, function_us, source="m.py:5", code=name, path=path, python_calls=9)
            for name in "abcde"
        ]
        ops = [operator("mm", "step"), *added]
        return Work({"python_calls": Count(45, 45, 45)}, ops=ops, functions=functions)

    # Every function is slower alike, as on a throttled machine.
    found = diagnose(work(200), work(400, operator("alias", "step")), "time_us", 1000)
    assert found.causes == [
        "the cause was not found: no operator or function explains much of the time"
    ]


def test_a_new_layout_is_named_in_a_model_that_has_no_line_of_yours(project):
    project.write("""
        def test_step(opprof):
            more = setting("SLOW") > 1
            layout = torch.contiguous_format if more else torch.channels_last
            x = torch.ones(1 + more, 8, 16, 16).to(memory_format=layout)
            opprof(torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3)), x)
    """)
    project.update("--opprof-work-only")
    culprit = project.check("--opprof-work-only", SLOW=2).only["culprits"][0]
    assert culprit["changed_arguments"] == ["input's layout channels_last -> contiguous"]


def test_a_share_of_wall_time_says_so_below_a_devices_busy_time():
    result = Result(test="t", device="cuda", verdict="regressed", metric="time_us", reason="212 us")
    result.time_us, result.wall_us, result.baseline_wall_us = 212, 1700, 1400
    result.slower_by_us, result.culprits = 300, [Culprit(None, Row("aten::item", 16, 24.0))]
    assert explanation(result)[-1].endswith("8% of the +300 us in wall time")
