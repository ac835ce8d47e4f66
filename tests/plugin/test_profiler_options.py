"""The rest of torch.profiler, reached from a test."""

import json

import torch


def test_a_handler_exports_alongside_us_and_stacks_fold(project):
    project.write("""
        from torch.profiler import tensorboard_trace_handler

        def handler(profile):
            tensorboard_trace_handler("tensorboard")(profile)
            profile.export_stacks("torch.stacks")

        def multiply(x):
            spend(1000)
            return x @ x

        @pytest.mark.perf(profiler={"on_trace_ready": handler, "with_stack": True})
        def test_step(opprof):
            opprof(multiply, torch.ones(128, 128))
    """)
    run = project.check("--opprof-export=ours")
    assert (run.only["verdict"], run.only["flops"]) == ("new", 2 * 128**3)
    for folder in ("tensorboard", "ours"):
        (path,) = (project.path / folder).rglob("*.pt.trace.json")
        assert "aten::mm" in {row["name"] for row in json.loads(path.read_text())["traceEvents"]}
    if torch.__version__ >= "2.12":  # before that, Python calls reach only torch's own export
        (folded,) = project.path.rglob("*.folded")
        assert "multiply;aten::matmul;aten::mm " in folded.read_text()
    assert "multiply" in (project.path / "torch.stacks").read_text()


def test_an_error_in_a_handler_fails_the_test(project):
    project.write("""
        def test_step(opprof):
            opprof.measure(lambda: spend(100), profiler={"on_trace_ready": lambda _: 1 / 0})
    """)
    run = project.update()
    assert (run.ret, project.baselines()) == (1, {})
    assert "ZeroDivisionError" in run.text


def test_the_execution_trace_observer(project):
    project.write("""
        def test_step(opprof):
            observer = torch.profiler.ExecutionTraceObserver().register_callback("graph.json")
            x = torch.ones(8, 8)
            options = {"execution_trace_observer": observer}
            opprof.measure(lambda: (spend(1000), x @ x), profiler=options)
    """)
    assert project.check().only["flops"] == 1024
    nodes = json.loads((project.path / "graph.json").read_text())["nodes"]
    assert "aten::mm" in {node["name"] for node in nodes}


def test_unprofiled_drops_operators_and_keeps_time(project):
    project.write("""
        def test_step(opprof):
            x = torch.ones(8, 8)
            for _ in opprof.steps():
                x @ x
                with opprof.unprofiled():
                    x @ x
                    spend(1000)
                x @ x
    """)
    result = project.check().only
    assert (result["flops"], round(result["time_us"], -2)) == (2 * 1024, 1000)


def test_ranges_run_in_steps_of_their_own(project):
    project.write("""
        @pytest.mark.parametrize("ranges", ["itt", "nvtx"])
        def test_step(opprof, ranges):
            kinds = []
            for _ in opprof.steps(ranges=ranges):
                spend(1000)
                kinds.append(torch._C._autograd._profiler_type().name)
            available = (torch.cuda if ranges == "nvtx" else torch.profiler.itt).is_available()
            assert kinds.count(ranges.upper()) == 3 * available
    """)
    run = project.check()
    assert run.ret == 0
    assert all(r["verdict"] == "new" or "cannot emit" in r["reason"] for r in run.results)
