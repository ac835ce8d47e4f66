"""Ten realistic regressions are caught and named, and two good changes pass."""

import re
import textwrap

import pytest

from pytest_opprof.causes.diagnosis import diagnose
from pytest_opprof.model.work import Row, Work

MODEL = """\
import os
import fake_time, torch
import torch.nn.functional as F
from torch import nn
from fake_time import spend

PLANT = os.environ.get("PLANT")
KEPT = []

def validate():
    fake_time.now_ns += 900_000 if PLANT == "python" else 100_000

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(64, 64)

    def forward(self, x):
        q = self.qkv(x).unflatten(-1, (4, 16)).transpose(1, 2)
        if PLANT == "contiguous":
            q = q.contiguous()
        if PLANT == "eager":
            q = (q @ q.transpose(-1, -2)).softmax(-1) @ q
        else:
            q = F.scaled_dot_product_attention(q, q, q)
        return q.transpose(1, 2).flatten(2)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = Attention()

    def forward(self, x):
        return self.attn(x).tanh()

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        spend(1000)
        validate()
        for block in self.blocks:
            x = block(x)
        if PLANT == "item":
            [x[0, 0, n].item() for n in range(12)]
        if PLANT == "retained":
            KEPT.append(x)
        if PLANT == "clone":
            x[:1].clone()
        return x
"""

FORWARD = """
    from model import PLANT, Model

    def test_step(opprof):
        model, x = Model(), torch.ones(4, 128, 64)
        if PLANT == "double":
            model, x = model.double(), x.double()
        with torch.set_grad_enabled(PLANT == "grad"):
            opprof(model, x)
"""

GENERATE = """
    CACHE = os.environ.get("PLANT") != "no cache"

    def test_step(opprof):
        weight, tokens = torch.ones(64, 64), torch.ones(40, 64)

        def generate():
            cache = torch.empty(65536 * CACHE)
            for length in range(20, 40):
                spend(100 if CACHE else 200)
                tokens[length - 1 if CACHE else 0 : length] @ weight
            # Bystanders, as in transformers: a mask is checked, and has another dtype.
            mask = tokens[0, :2].long() if not CACHE else tokens[0, :2]
            mask.sum()
            CACHE or bool(mask[0])

        opprof(generate)
"""

COMPILED = """
    PLANT = os.environ.get("PLANT")

    def activation(x, scale):
        y = x.sin()
        if PLANT == "break":
            print(end="")
        return y.cos() * len(scale)

    def test_step(opprof):
        torch.compiler.reset()
        graphs = []

        def backend(graph, inputs):
            return lambda *args: (graphs.append(1), graph(*args))[1]

        compiled, x = torch.compile(activation, backend=backend), torch.ones(8)
        for count in opprof.steps():
            spend(1000)
            compiled(x, "late" if PLANT == "recompile" and count > 20 else "early")
        graphs.clear()
        compiled(x, "early")
        assert graphs, "it was left eager"
"""


def line_of(text):
    (number,) = [n for n, line in enumerate(MODEL.splitlines(), 1) if text in line]
    return f"model.py:{number}"


@pytest.fixture
def project(project):
    (project.path / "model.py").write_text(MODEL)
    return project


def first_lines(run):
    assert (run.ret, run.only["verdict"]) == (1, "regressed")
    return re.search(r"(?m)^regressed: .*\n.*\n.*", run.text)[0]


@pytest.mark.parametrize(
    ("source", "plant", "words"),
    [
        (
            FORWARD,
            "eager",
            ["no longer calls aten::scaled_dot_product_attention", line_of(".softmax")],
        ),
        (GENERATE, "no cache", ["same calls on larger shapes", "aten::matmul [1, 64] -> [39, 64]"]),
        (
            FORWARD,
            "contiguous",
            [
                "aten::contiguous [4, 4, 128, 16]   0 -> 4 calls",
                f"{line_of('q.contiguous')} in blocks.*.attn",
            ],
        ),
        (FORWARD, "double", ["dtype changed from float to double"]),
        (
            FORWARD,
            "grad",
            ["grad mode is now on", "as in Attention.forward at model.py:", "no_grad"],
        ),
        (FORWARD, "item", ["syncs 0 -> 12", "aten::item []   0 -> 12 calls", line_of(".item()")]),
        (FORWARD, "python", [f"into Python, in validate at {line_of('def validate')}"]),
        (
            FORWARD,
            "retained",
            [f"each step retains 131 kB from aten::tanh in Block.forward at {line_of('.tanh()')}"],
        ),
        (COMPILED, "break", ["graph break: ", "print", "test_it.py:11"]),
        (COMPILED, "recompile", ["recompiled: activation (test_it.py:8)"]),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
@pytest.mark.slow(but_first_case=True)
def test_the_first_lines_name_the_cause(project, source, plant, words):
    project.write(source)
    assert project.update().ret == 0
    lines = first_lines(project.check(PLANT=plant))
    assert [word for word in words if word not in lines] == [], lines


@pytest.mark.parametrize(
    ("source", "before", "after", "verdict"),
    [(GENERATE, "no cache", "", "improved"), (FORWARD, "", "clone", "unchanged")],
    ids=["cache", "clone"],
)
@pytest.mark.slow(but_first_case=True)
def test_good_changes_pass(project, source, before, after, verdict):
    project.write(source)
    project.update(PLANT=before)
    # A cache needs memory, which no gain in time excuses.
    project.write(
        "pytestmark = pytest.mark.perf(tolerance={'peak_bytes': None, 'total_bytes': None})\n"
        + textwrap.dedent(source)
    )
    run = project.check("--opprof-stored-only", PLANT=after, runs=None)
    assert (run.ret, run.only["verdict"]) == (0, verdict)


def test_a_small_operators_dtype_is_no_cause_however_slow_it_happened_to_be():
    def work(rows, dtype, mask_us):
        product = Row("aten::mm", calls=1, flops=rows << 20, shape=f"[{rows}, 64]", time_us=50)
        return Work({}, ops=[product, Row("aten::sum", calls=1, dtype=dtype, time_us=mask_us)])

    (cause,) = diagnose(work(1, "float", 1), work(40, "long int", 30), "flops", 100).causes
    assert cause.startswith("the step makes the same calls on larger shapes")


@pytest.mark.slow
def test_lines_that_merely_moved_are_no_change(project):
    project.write(FORWARD)
    project.update()
    before = project.baselines()
    (project.path / "model.py").write_text("\n" * 7 + MODEL)
    assert project.update().only["culprits"] == []
    assert project.baselines() == before
    (culprit,) = [c for c in project.check(PLANT="contiguous").only["culprits"] if c["delta_calls"]]
    assert culprit["source"] == f"model.py:{int(line_of('q.contiguous')[9:]) + 7}"


def test_a_backward_operator_has_its_forward_line(project):
    project.write("""
        def test_step(opprof):
            x = torch.ones(256, 256, requires_grad=True)
            for _ in opprof.steps():
                y = x.sin()
                if setting("MORE", 0):
                    y = y.cumprod(0)
                y.sum().backward()
    """)
    project.update("--opprof-work-only")
    culprits = project.check("--opprof-work-only", MORE=1).only["culprits"]
    sources = {one["op"]: one["source"] for one in culprits}
    assert sources["CumprodBackward0"] == sources["aten::cumprod"] == "test_it.py:11"


def test_explaining_changes_no_count_and_its_failure_loses_no_figure(project):
    project.write("""
        from torch.utils._python_dispatch import _get_current_dispatch_mode

        def test_step(opprof):
            layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
            x = torch.ones(2, 8, 16)

            def step(fussy=False):
                spend(1000)
                assert not (fussy and _get_current_dispatch_mode())
                with torch.no_grad():
                    layer(x)

            opprof.measure(step, name="a", explain=False)
            opprof.measure(step, name="b")
            opprof.measure(lambda: step(fussy=True), name="c")
    """)
    run = project.check()
    counts = {
        (r["flops"], r["allocated_bytes"], r["kernel_count"], r["verdict"]) for r in run.results
    }
    assert (run.ret, len(counts)) == (0, 1)
    assert "raised AssertionError" in run.results[2]["notes"][0]


def test_a_budget_names_what_uses_it(project):
    project.write(FORWARD + "    test_step = pytest.mark.perf(budget_syncs=0)(test_step)")
    assert f"aten::item []   12 syncs   {line_of('.item()')}" in project.check(PLANT="item").text


def test_line_timings_for_a_named_function(project):
    pytest.importorskip("line_profiler")
    project.write("""
        def prepare():
            spend(1000 * setting("SLOW"))
            time.sleep(0.1 if setting("SLOW") > 1 else 0)

        def test_step(opprof):
            opprof.measure(prepare, lines=[prepare], max_steps=30)
    """)
    project.update()
    assert "on test_it.py:8: time.sleep(" in project.check(SLOW=2).text
    assert "timed under line_profiler" in (project.path / "reports/opprof.html").read_text()


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("for _ in opprof.steps(loader): spend(1000)", "other processes"),
        ("opprof(lambda: (spend(1000), burn()))", "other processes"),
    ],
)
@pytest.mark.slow(but_first_case=True)
def test_work_that_cannot_be_seen_is_said(project, step, words):
    project.write(f"""
        import subprocess

        def burn():
            subprocess.run([sys.executable, "-S", "-c", "sum(range(10**6))"])

        @pytest.mark.perf(max_steps=9)
        def test_step(opprof):
            loader = torch.utils.data.DataLoader(range(64), num_workers=1)
            {step}
    """)
    assert words in " ".join(project.check(subprocess=True).only["notes"])
