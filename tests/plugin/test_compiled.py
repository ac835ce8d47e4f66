"""What torch.compile did. Only the last test needs Inductor, and so a C++ compiler."""

import json
import shutil

import pytest

COUNTS = ("graphs", "graph_nodes", "guards", "compiled_kernels")
WORK = "--opprof-work-only"


def line_of(project, text):
    lines = (project.path / "test_it.py").read_text().splitlines()
    return f"test_it.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"


def test_counts_do_not_depend_on_what_ran_earlier(project):
    project.write("""
        torch.compiler.reset()

        @torch.compile(backend="eager")
        def function(x):
            rows, columns = x.shape
            return x.view(rows * 2, columns // 2).sin()

        @pytest.mark.parametrize("rows", [2, 2, 3], ids=["first", "again", "dynamic"])
        def test_compiled(opprof, rows):
            x = torch.ones(rows, 4)
            measured = opprof.measure(lambda: function(x))
            assert (measured.graphs, measured.graph_nodes) == (1, 3)
            assert measured.guards > 0 and measured.compile_us > 0
            from torch._dynamo import utils
            for _ in range(100):  # more than torch itself keeps
                utils._compilation_metrics.append(utils.CompilationMetrics())

        def test_eager(opprof):
            opprof(torch.ones, 4)
    """)
    run = project.check(WORK)
    assert run.ret == 0, run.text
    again, dynamic, first, eager = run.results
    assert (first["guards"], first["compile_us"]) == (again["guards"], again["compile_us"])
    stages = dynamic["compile_stages"]
    assert stages["dynamo_us"] + stages["aot_autograd_us"] == dynamic["compile_us"]
    assert first["compiled_kernels"] is None
    assert [eager[name] for name in (*COUNTS, "compile_us")] == [None] * 5


def test_an_unrolled_loop_fails_and_a_few_more_nodes_do_not(project):
    project.write("""
        def function(x, turns):
            x = x.cos()
            for _ in range(turns):
                x = x.sin()
            return x

        @pytest.mark.parametrize("turns", [6, 20])
        def test_step(opprof, turns):
            torch.compiler.reset()
            turns = turns if setting("CHANGED", 0) else 2
            opprof(torch.compile(function, backend="eager"), torch.ones(4), turns)
    """)
    project.update(WORK)
    run = project.check(WORK, CHANGED=1)
    assert run.verdicts == {"test_step[6]": "unchanged", "test_step[20]": "regressed"}
    assert run.results[1]["reason"] == "graph nodes 4 -> 22"
    assert run.results[1]["causes"] == [
        f"the graph grew at {line_of(project, 'x.sin')}, which is traced into 20 operators, "
        "up from 2: x = x.sin()"
    ]


def test_our_context_managers_neither_break_nor_recompile(project):
    project.write("""
        @pytest.mark.parametrize("kind", ["region", "paused", "unprofiled"])
        def test_step(opprof, kind):
            torch.compiler.reset()
            manager, arguments = getattr(opprof, kind), ["core"] * (kind == "region")

            @torch.compile(backend="eager", fullgraph=True)
            def step(x):
                with manager(*arguments):
                    return x @ x

            x = torch.ones(4, 4)
            step(x)
            with torch.compiler.set_stance("fail_on_recompile"):
                options = {"threads": None, "explain": False}
                measured = opprof.measure(lambda: (spend(1000), step(x)), **options)
            assert (measured.recompiles, measured.graph_breaks, measured.flops) == (0, 0, 128)
    """)
    run = project.check()
    assert run.ret == 0, run.text
    assert set(run.verdicts.values()) == {"new"}


def test_a_compile_budget(project):
    project.write("""
        @pytest.mark.parametrize("budget_us", [1, 1e9])
        def test_step(opprof, budget_us):
            torch.compiler.reset()
            step, x = torch.compile(lambda x: x.sin(), backend="eager"), torch.ones(4)
            opprof.measure(lambda: (spend(1000), step(x)), budget_compile_us=budget_us)
    """)
    run = project.check()
    found = {one["budgets"]["budget_compile_us"]: one for one in run.results}
    assert (found[1]["verdict"], found[1]["metric"]) == ("over_budget", "compile_us")
    assert found[1e9]["verdict"] == "new"
    assert "compiling took" in run.text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_packaged_models_are_counted_or_listed(project):
    """AOTInductor's own runner takes a minute to build, so benchmarks/compiled has the real one."""
    runtime = project.path / "site-packages/onnxruntime/__init__.py"
    runtime.parent.mkdir(parents=True)
    runtime.write_text("def run(x):\n    return x\n")
    project.write("""
        import warnings
        sys.path.insert(0, "site-packages")

        class Runner:
            def boxed_run(self, x):
                return x

        @pytest.mark.parametrize("how", ["frozen", "optimized", "onednn", "aoti", "onnx"])
        def test_step(opprof, how, monkeypatch, request):
            warnings.simplefilter("ignore")
            model, x = torch.nn.Conv2d(2, 2, 1).eval(), torch.ones(1, 2, 4, 4)
            model = torch.jit.freeze(torch.jit.trace(torch.nn.Sequential(model).eval(), x))
            if how == "optimized":
                model = torch.jit.optimize_for_inference(model)
            elif how == "onednn":
                torch.jit.enable_onednn_fusion(True)
                request.addfinalizer(lambda: torch.jit.enable_onednn_fusion(False))
            elif how == "aoti":
                monkeypatch.setattr(torch._C._aoti, "Runner", Runner, raising=False)
                model = lambda x: Runner().boxed_run(x)
            elif how == "onnx":
                from onnxruntime import run as model
            before = Runner.boxed_run
            with torch.no_grad():
                opprof(model, x)
            assert Runner.boxed_run is before
    """)
    run = project.check(WORK)
    assert run.ret == 0, run.text
    found = {
        one["test"].partition("[")[2][:-1]: one["flops"] or one["uncounted"] for one in run.results
    }
    assert found.pop("optimized") in (128, ["TorchScript kernels"])  # it depends on torch's build
    assert found.pop("onednn") in (128, ["TorchScript kernels"])
    assert found == {
        "frozen": 128,
        "aoti": ["AOTInductor kernels"],
        "onnx": ["onnxruntime kernels"],
    }


@pytest.mark.real_start  # Inductor reads its settings as it is imported
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.slow
def test_a_broken_fusion_names_its_lines(project, tmp_path):
    from torch._dynamo.utils import CompilationMetrics

    if not hasattr(CompilationMetrics, "inductor_provenance"):
        pytest.skip("this torch cannot track lines")
    project.write("""
        import cProfile
        from pytest_opprof.record.explain import functions

        @torch.library.custom_op("compiled::halve", mutates_args=())
        def halve(x: torch.Tensor) -> torch.Tensor:
            return x * 0.5

        halve.register_fake(torch.empty_like)
        BROKEN = bool(setting("CHANGED", 0))

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.second = torch.nn.ReLU(), torch.nn.ReLU()

            def forward(self, x):
                x = x + 1
                x = self.first(x)
                if BROKEN:
                    x = halve(x)
                    x = self.second(x + 1)
                return x

        def test_step(opprof):
            # So that the C++ compiler runs once, for every kernel here.
            quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
            x = torch.ones(1000)
            model = torch.compile(Model(), options=quick | {"inplace_buffers": False})
            opprof.measure(lambda: model(x), threads=None)

            # Or a slower kernel would be blamed on the Python that calls it.
            with cProfile.Profile() as profile:
                model(x)
            assert any(str(e.code).endswith(functions._INDUCTOR_KERNEL) for e in profile.getstats())
    """)
    keywords = {"runs": None, "TORCHINDUCTOR_CACHE_DIR": tmp_path}
    texts = ("x = x + 1", "first(x)", "= halve(x)", "second(x + 1)")
    add, first, halve, second = (line_of(project, text) for text in texts)
    run = project.update(WORK, **keywords)
    assert run.ret == 0, run.text
    before = run.only
    assert (before["compiled_kernels"], before["kernel_count"]) == (1, 1)
    assert before["compile_stages"]["caches"] == "cold"
    lines = [{"source": add, "module": "Model"}, {"source": first, "module": "first"}]
    assert before["fused_kernels"] == [{"name": "cpp_fused_add_relu", "lines": lines}]

    after = project.check(WORK, "--opprof-export=traces", CHANGED=1, **keywords).only
    assert (after["verdict"], after["metric"]) == ("regressed", "compiled_kernels")
    assert after["causes"] == [
        f"a fusion broke at {halve}: 1 kernel became 3",
        "the compiler cannot fuse compiled::halve",
        "16 kB more go through memory",
    ]
    # Both kernels have the same operators, so only Inductor's own record can tell them apart.
    (trace,) = (project.path / "traces").rglob("*.json")
    events = json.loads(trace.read_bytes())["traceEvents"]
    kernels = sorted((e for e in events if e["name"].startswith("cpp_")), key=lambda e: e["ts"])
    assert kernels[0]["args"]["fused from"].startswith(f"{add} in Model, {first} in first")
    assert kernels[1]["args"]["fused from"] == f"{second} in Model, {second} in second"


def test_recompiles_are_counted_under_fullgraph(project):
    project.write("""
        def test_step(opprof):
            step = torch.compile(lambda x: x.neg(), backend="eager", fullgraph=True, dynamic=False)
            for number in opprof.steps():
                step(torch.ones(2 + (number > 20))), spend(1000)
    """)
    assert project.check().only["recompiles"] == 1
