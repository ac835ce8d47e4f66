"""Total memory, and steps on tensors that hold no data."""

import pytest

TRAINING = """
from contextlib import nullcontext
from torch import nn
from torch.utils.checkpoint import checkpoint

def test_step(opprof):
    with opprof.fake_tensors() if setting("FAKE", 0) else nullcontext():
        blocks = [nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in "ab"]
        model = nn.Sequential(*blocks).to(torch.float32)
        kind = torch.optim.AdamW if setting("ADAM", 1) else torch.optim.SGD
        optimizer, x = kind(model.parameters()), torch.ones(int(setting("ROWS", 512)), 128)

        def step():
            y = x
            for block in model:
                y = checkpoint(block, y, use_reentrant=False) if setting("CHECKPOINT") else block(y)
            y.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            spend(100_000)

        opprof(step)
"""
WEIGHT_BYTES = 2 * 4 * (2 * 128 * 512 + 512 + 128)


@pytest.mark.slow
def test_fake_and_real_tensors_give_the_same_figures(project):
    project.write(TRAINING)
    real, fake = (project.check("--opprof-work-only", FAKE=fake).only for fake in (0, 1))
    assert fake["flops"] == real["flops"]
    for count in ("peak_bytes", "total_bytes"):
        assert fake[count] == pytest.approx(real[count], rel=0.02)
    for result in (real, fake):
        kinds = result["bytes_by_kind"]
        assert sum(kinds.values()) == result["total_bytes"]
        assert (kinds["parameters"], kinds["other"] // 1000) == (
            WEIGHT_BYTES,
            512 * 128 * 4 // 1000,
        )
        assert kinds["optimizer_state"] == pytest.approx(2 * WEIGHT_BYTES, abs=100)
        assert 0 < kinds["gradients"] <= WEIGHT_BYTES


def test_dropped_checkpointing_fails_and_names_its_line(project):
    project.write(TRAINING)
    assert project.update(runs=None, FAKE=1).only["time_us"] is None
    assert project.baseline_file().parts[-3] == "work-only"
    assert project.check(runs=None, FAKE=1).only["verdict"] == "unchanged"
    result = project.check(runs=None, FAKE=1, CHECKPOINT=0).only
    assert (result["verdict"], result["processes"]) == ("regressed", 1)
    assert result["causes"][0].endswith("gone; it was in test_step.step at test_it.py:20")
    assert "memory for activations grew" in result["causes"][1]
    assert "at the peak comes from test_it.py:20" in result["causes"][-1]
    assert 'class="curve baseline"' in (project.path / "reports/opprof.html").read_text()


def test_optimizer_state_is_gated_although_no_step_allocates_it(project):
    project.write(TRAINING)
    project.update("--opprof-work-only", ADAM=0)
    run = project.check("--opprof-work-only", ADAM=1)
    assert (run.ret, "total memory" in run.text) == (1, True)
    assert "memory for optimizer state grew" in run.text


@pytest.mark.parametrize("making", ["FakeTensorMode()", "torch.device('meta')", "fake_tensors()"])
@pytest.mark.parametrize("inside", ["torch.ones(40_000_000_000)", "x + 1"])
def test_a_step_without_data_is_recognised_and_never_timed(project, making, inside):
    project.write(f"""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from pytest_opprof import fake_tensors
    @pytest.mark.perf(budget_peak_bytes=80e9)
    def test_step(opprof):
        calls = []
        with {making}:
            x = torch.ones(40_000_000_000)
            if "ones" in "{inside}":
                opprof(lambda: calls.append(1) or {inside})
        if not calls:
            opprof(lambda: calls.append(1) or {inside})
        assert len(calls) <= 9
    """)
    result = project.check().only
    assert (result["verdict"], result["time_us"]) == ("over_budget", None)
    assert result["peak_bytes"] == 160e9
    assert result["total_bytes"] == (320e9 if "x" in inside else 160e9)


def test_a_real_step_that_also_uses_meta_tensors_keeps_its_time(project):
    project.write("""
    def test_step(opprof):
        opprof(lambda: (torch.ones(1000, device="meta") + 1, torch.ones(1000) + 1, spend(500)))
    """)
    result = project.check().only
    assert (result["time_us"], result["total_bytes"] < 9000) == (pytest.approx(500, rel=0.02), True)


def test_a_step_that_loses_its_data_does_not_pass_as_new(project):
    project.write(TRAINING)
    project.update(FAKE=0, ROWS=8)
    run = project.check(FAKE=1, ROWS=8)
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")


def test_a_time_budget_is_refused(project):
    project.write("""
    @pytest.mark.perf(budget_us=800)
    def test_step(opprof):
        with opprof.fake_tensors():
            opprof(torch.ones, 10)
    """)
    run = project.check()
    assert (run.ret, "budget_us limits a time" in run.only["reason"]) == (1, True)


@pytest.mark.parametrize("line", ["x.sum().item()", "x.nonzero()"])
@pytest.mark.parametrize(
    ("making", "flags"), [("opprof.fake_tensors()", []), ("torch.device('meta')", ["--opprof"])]
)
def test_an_operator_that_needs_data_names_its_line(project, line, making, flags):
    project.write(f"""
    def test_step(opprof):
        with {making}:
            x = torch.ones(10)
            opprof(lambda: {line})
    """)
    run = project.run(*flags)
    assert f"test_it.py:9: opprof(lambda: {line})" in run.text
    assert (run.ret, "a form whose shapes are fixed" in run.text) == (1, True)


def test_total_memory_does_not_depend_on_other_tests_or_on_timing(project):
    project.write("""
    held = []
    @pytest.mark.parametrize("earlier", [0, 1_000_000])
    def test_step(opprof, earlier):
        held.append(torch.ones(earlier))
        cache = [torch.ones(50_000)]
        def step():
            spend(500 if earlier else 50)
            cache[0] = torch.cat([cache[0], torch.ones(100)])
        opprof(step)
    """)
    first, second = (result["total_bytes"] for result in project.check().results)
    assert first == second < 600_000


def test_what_setup_frees_counts_once(project):
    project.write("""
    @pytest.mark.perf(budget_total_bytes=8.1e6)
    def test_step(opprof):
        x, kept = torch.ones(1_000_000), []
        assert opprof.measure(lambda: kept.append(x + x), setup=kept.clear).total_bytes == 8e6
    """)
    assert project.check("--opprof-work-only").outcome.parseoutcomes() == {"passed": 1}


@pytest.mark.parametrize("last", ["nn.Linear(64, 64, bias=False)", "Attention()"])
def test_checkpointing_counts_only_what_it_computes_again(project, last):
    project.write(
        f"""
    from torch import nn
    from torch.utils.checkpoint import checkpoint
    class Attention(nn.Module):
        def forward(self, x):
            return torch.addmm(x, x, x).exp()
    def test_step(opprof):
        block = nn.Sequential(nn.Linear(64, 64, bias=False), nn.GELU(), {last})
        x = torch.randn(64, 64, requires_grad=True)
        opprof(lambda: checkpoint(block, x, use_reentrant=False).sum().backward())
    """.replace("Attention", "EndsLater")
    )
    products = 7 if "Linear" in last else 8
    assert project.check("--opprof-work-only").only["flops"] == products * 2 * 64**3


@pytest.mark.parametrize("how", ["sharded", "split"])
@pytest.mark.slow
def test_one_cpu_gates_a_rank_of_64(project, how):
    project.write(f"""
    from contextlib import nullcontext
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    @pytest.fixture
    def mesh():
        dist.init_process_group("fake", rank=0, world_size=64, store=FakeStore())
        yield init_device_mesh("cpu", (64,))
        dist.destroy_process_group()

    def sharded(model, mesh):
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)

    def split(model, mesh):
        plan = {{"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}}
        parallel.parallelize_module(model, mesh, plan)

    @pytest.mark.parametrize("fake", [True, False])
    def test_step(opprof, mesh, fake):
        with opprof.fake_tensors() if fake else nullcontext():
            model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
            {how}(model, mesh)
            optimizer, x = torch.optim.AdamW(model.parameters()), torch.ones(64, 512)
            for _ in opprof.steps():
                model(x).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    """)
    run = project.check("--opprof-work-only", subprocess=True)
    assert run.ret == 0, run.text
    real, fake = run.results
    for count in ("collectives", "collective_bytes", "flops"):
        assert fake[count] == real[count] > 0
    assert fake["total_bytes"] == pytest.approx(real["total_bytes"], rel=0.05)
    assert fake["bytes_by_kind"]["optimizer_state"] == pytest.approx(2 * 4 * 2**20 / 64, rel=0.1)


def test_loading_a_model_by_way_of_meta_tensors_is_timed(project):
    project.write("""
    def test_step(opprof):
        weights = torch.nn.Linear(512, 512).state_dict()
        for _ in opprof.steps():
            torch.nn.Linear(512, 512, device="meta").load_state_dict(weights, assign=True)
            spend(1000)
    """)
    assert project.check().only["time_us"] == pytest.approx(1000, rel=0.01)


def test_sparse_tensors_count(project):
    project.write("def test_step(opprof): opprof(torch.ones(100, 100).to_sparse().sum)")
    assert project.check("--opprof-work-only").only["total_bytes"] >= 10_000 * (4 + 2 * 8)
