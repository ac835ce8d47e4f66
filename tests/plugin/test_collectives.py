"""Counts of collectives, under torch's fake process group."""

import pytest

from pytest_opprof.baselines.format import decode

FAKE = """
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
PLANT = os.environ.get("PLANT")

@pytest.fixture
def group():
    dist.init_process_group("fake", rank=0, world_size=64, store=FakeStore())
    yield dist.group.WORLD
    dist.destroy_process_group()
"""
# With x of 128 bytes: the call, and the name and bytes of its row.
KINDS = [
    ("dist.all_reduce(x)", "all_reduce among 64 ranks", 128),
    ("dist.all_reduce(x, group=pair, async_op=True).wait()", "all_reduce among 2 ranks", 128),
    ("dist.all_gather([x, x], x, group=pair)", "all_gather among 2 ranks", 256),
    ("dist.reduce_scatter(x, [x, x], group=pair)", "reduce_scatter among 2 ranks", 256),
    ("dist.all_to_all_single(x, x)", "all_to_all among 64 ranks", 128),
    ("dist.broadcast(x.float(), 0)", "broadcast among 64 ranks", 256),
    ("dist.reduce(x, 0)", "reduce among 64 ranks", 128),
    ("dist.gather(x, [x, x], group=pair)", "gather among 2 ranks", 256),
    ("dist.scatter(x, [x, x], group=pair)", "scatter among 2 ranks", 256),
    ("dist.send(x, 1)", "send among 64 ranks", 128),
    ("dist.recv(x, 1)", "recv among 64 ranks", 128),
    ("dist.barrier()", "barrier among 64 ranks", 0),
    ("functional.all_reduce(x, 'sum', group) + 1", "all_reduce among 64 ranks", 128),
]


def test_each_kind_has_its_group_bytes_and_line(project):
    calls = "\n".join(f"        {call}" for call, *_ in KINDS)
    project.write(f"""{FAKE}
def test_step(opprof, group):
    x, pair = torch.ones(64, dtype=torch.bfloat16), dist.new_group([0, 1])
    for _ in opprof.steps():
{calls}

def test_without_a_group(opprof):
    opprof(torch.ones, 4)
""")
    step, without = project.update("--opprof-work-only").results
    total_bytes = sum(size_bytes for *_, size_bytes in KINDS)
    assert (step["collectives"], step["collective_bytes"]) == (len(KINDS), total_bytes)
    (record,) = decode(project.baseline_file().read_bytes()).measurements
    assert [(row.code, row.name, row.message_bytes) for row in record.work.collectives] == KINDS
    assert not record.work.regions
    assert without["collectives"] is None
    assert b"collective" not in project.baseline_file("test_without_a_group.json").read_bytes()


def test_what_fails_and_what_does_not(project):
    project.write(f"""{FAKE}
def test_a_first_one(opprof, group):
    opprof(lambda: PLANT and dist.barrier())

@pytest.mark.parametrize("more", [1, 3])
def test_bytes(opprof, group, more):
    opprof(dist.all_reduce, torch.ones(100 + more * bool(PLANT)))

def test_every_tenth_step(opprof, group):
    for n in opprof.steps():
        if PLANT and n % 10 == 9:
            dist.barrier()

def test_over_budget(opprof, group):
    measured = opprof.measure(lambda: dist.barrier(), budget_collectives=0 if PLANT else 1)
    assert (measured.collectives, measured.collective_bytes) == (1, 0)
""")
    assert project.update("--opprof-work-only").ret == 0
    run = project.check("--opprof-work-only", PLANT=1)
    assert [(one["verdict"], one["metric"]) for one in run.results] == [
        ("regressed", "collectives"),
        ("unchanged", None),
        ("regressed", "collective_bytes"),
        ("regressed", "collectives"),
        ("over_budget", "collectives"),
    ]
    assert "barrier among 64 ranks   0 -> 1 call   test_it.py:" in run.text
    assert "all_reduce among 64 ranks   +12 B" in run.text
    assert "barrier among 64 ranks   1 calls   test_it.py:" in run.text


@pytest.mark.parametrize("parallel", ["fsdp", "tensor"])
def test_a_sharded_model_agrees_with_torch(project, parallel):
    project.write(f"""{FAKE}
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

def test_step(opprof, group):
    mesh = init_device_mesh("cpu", (64,))
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
    if {parallel == "fsdp"}:
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    else:
        parallelize_module(model, mesh, {{"0": ColwiseParallel(), "2": RowwiseParallel()}})
    x = torch.ones(2, 64, requires_grad=True)
    step = lambda: model(x).sum().backward()
    measured = opprof.measure(step, max_steps=10)
    with CommDebugMode() as torch_says:
        step()
    assert measured.collectives == torch_says.get_total_counts() > 1
""")
    assert project.update("--opprof-work-only", subprocess=True).ret == 0
    (record,) = decode(project.baseline_file().read_bytes()).measurements
    assert {row.module for row in record.work.collectives} >= {"0", "2"}


def test_a_first_step_whose_time_goes_into_a_backward_hook(project):
    """As with FSDP and DTensor. The first step's profile is cut off after 0.1 s."""
    project.write("""
def test_step(opprof):
    x, first = torch.ones(4, 4, requires_grad=True), iter([0.2])
    def spin(_):
        until_s = time.process_time() + next(first, 0)
        while time.process_time() < until_s:
            pass
    x.sum().backward()  # whatever that imports must not use the time up
    x.register_hook(spin)
    opprof(lambda: (x @ x).sum().backward())
""")
    assert project.check("--opprof-work-only", subprocess=True).only["flops"] == 3 * 128
