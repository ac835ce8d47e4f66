"""Jobs of several ranks on gloo. Each job holds many cases, since starting one is the cost."""

import json
import shutil

import pytest
from job import GROUP, run_job
from project import SUPPORT

GATED = f"""{GROUP}
@pytest.mark.perf(max_steps=20, runs=1)
def test_extra(opprof):
    x = torch.ones(8)
    def step():
        spend(100_000)
        dist.all_reduce(x)
        if PLANT:
            dist.all_reduce(x.clone())  # extra
    opprof(step)

@pytest.mark.perf(max_steps=20, runs=1)
def test_one_rank_computes_more(opprof):
    x = torch.ones(8, 8)
    opprof(lambda: [spend(100_000), [x @ x for _ in range(1 + RANK * (1 + bool(PLANT)))]])

def test_sleeps(opprof):
    def nap():
        spend(40_000)
        time.sleep(0.04)
    def step():
        spend(100_000)
        if PLANT and RANK == 1:
            nap()
        dist.barrier()
    opprof(step)

@pytest.mark.perf(runs=1)
def test_temporaries(opprof):
    x = torch.ones(20_000)
    for _ in opprof.steps():
        spend(100_000 * (2 - RANK))
        dist.all_gather([torch.empty_like(x) for _ in range(2)], x + 1)
"""


def test_an_update_and_a_check(project):
    project.write(GATED)
    update = run_job(project, "--opprof-update")
    assert update.statuses == [0, 0], update.text
    assert update.outputs[1] == ""
    stored = {
        name.rpartition("/")[2].removesuffix(".json"): json.loads(data)["measurements"][0]
        for name, data in project.baselines().items()
    }
    assert {one["conditions"]["ranks"] for one in stored.values()} == {2}
    assert len(stored["test_sleeps"]["samples"]) == 3
    apart = {name: one["other_ranks"] for name, one in stored.items() if "other_ranks" in one}
    assert list(apart) == ["test_one_rank_computes_more"]
    assert apart["test_one_rank_computes_more"][0]["work"]["counts"]["flops"] == [2048] * 3
    counts = stored["test_temporaries"]["work"]["counts"]
    assert (counts["retained_bytes"], counts["peak_bytes"]) == ([0] * 3, [400_000] * 3)

    check = run_job(project, "--opprof", PLANT=1)
    assert check.statuses == [1, 1]
    extra, more, sleeps, same = check.results.values()
    line = (project.path / "test_it.py").read_text().partition("# extra")[0].count("\n") + 1
    assert (extra["reason"], extra["culprits"][0]["source"]) == (
        "collectives 1 -> 2",
        f"test_it.py:{line}",
    )
    assert more["reason"].startswith("on rank 1, FLOPs 2.05 kFLOP -> 3.07 kFLOP")
    assert sleeps["time_us"] == pytest.approx(140_000, rel=0.01)
    assert sleeps["causes"][0] == "the others wait for rank 1"
    assert "confirmed in 3 repeats within the job" in sleeps["reason"]
    assert (same["verdict"], same["processes"]) == ("unchanged", 2)
    assert same["time_us"] == pytest.approx(200_000, rel=0.01)
    assert "accept: torchrun --nproc-per-node=2 -m pytest --opprof-update test_it.py" in check.text

    project.write("def test_extra(opprof): opprof(spend, 100_000)")
    alone = project.check().only
    assert "only for (cpu, 1 thread, 2 ranks)" in alone["reason"]


def test_device_time_is_the_slowest_ranks(project):
    shutil.copy(SUPPORT / "fake_gpu.py", project.path)
    project.pytester.makeconftest("from fake_gpu import pytest_configure")
    project.write("""
from fake_gpu import kernel

@pytest.mark.perf(budget_us=150_000, runs=2, explain=False)
def test_step(opprof):
    opprof(kernel, 100_000 * (1 + setting("RANK")))
""")
    result = run_job(project, "--opprof").results["test_step"]
    assert (result["device"], result["verdict"]) == ("cuda", "over_budget")
    assert result["reason"].startswith("200 ms, budget 150 ms, confirmed in 1 repeat")


UNEVEN = f"""{GROUP}
import itertools
x = torch.ones(4)

def step():
    spend(100_000)
    dist.all_reduce(x * 0)

def test_only_one_rank_has_steps_that_differ_and_leak(opprof):
    kept = []
    for n in opprof.steps(setup=dist.barrier, active=3 + RANK, explain=RANK == 0):
        step()
        if RANK and n % 3 == 0:
            kept.append(torch.ones(50_000))

def test_speedup(opprof):
    slower = lambda: (spend(100_000 * RANK), step(), dist.barrier())
    opprof.speedup(step, over=slower, at_least=1.5, check=None)

def test_short_steps_are_batched_alike(opprof):
    opprof(lambda: (spend(500 + 2000 * RANK), dist.barrier()))

def test_one_rank_runs_out(opprof):
    for _ in opprof.steps(iter(range(100 - 80 * RANK))):
        step()

def test_one_rank_cannot_be_measured(opprof):
    opprof.measure(step, device="cuda:7" if RANK else "cpu")

def test_one_rank_breaks(opprof):
    for n in opprof.steps():
        step()
        if RANK and n == 3:
            break

@pytest.mark.skipif(RANK == 1, reason="no room")
def test_one_rank_is_marked(opprof):
    dist.barrier()

def test_one_rank_skips(opprof):
    if RANK:
        pytest.skip("no data")
    opprof(step)

def test_one_rank_raises(opprof):
    for n in opprof.steps():
        step()
        assert not (RANK and n == 4), "bad batch"

def test_one_rank_fails_afterwards(opprof):
    opprof.measure(step, max_steps=12)
    assert RANK == 0, "wrong result"

def test_plain_skips():
    if RANK:
        pytest.skip("for rank 0")

def test_plain_fails():
    assert RANK == 0, "plainly wrong"

@pytest.fixture
def untidy():
    yield
    assert RANK == 0, "left a mess"

def test_teardown_fails(untidy):
    pass
"""


def test_ranks_that_differ_stay_together(project):
    project.write(UNEVEN)
    run = run_job(project, "--opprof-update", "--opprof-runs=2", "-rfEs")
    assert run.statuses == [1, 1]
    assert "4 failed, 7 passed, 2 skipped, 1 error" in run.text, run.text
    results = {name.removeprefix("test_"): one for name, one in run.results.items()}
    assert {name for name, one in results.items() if one["stored"]} == {
        *("only_one_rank_has_steps_that_differ_and_leak", "speedup"),
        *("short_steps_are_batched_alike", "one_rank_runs_out"),
    }
    assert results["speedup"]["speedup"] == pytest.approx(2, rel=0.02)
    assert results["short_steps_are_batched_alike"]["time_us"] == pytest.approx(2500, rel=0.02)
    assert "ended before the timing could be repeated" in str(results["one_rank_runs_out"]["notes"])
    assert results["one_rank_cannot_be_measured"]["reason"].startswith("on rank 1, ")
    for expected in (
        "the ranks parted ways: rank 0 before step 5; rank 1 after the test's last line",
        *("on rank 1: no room", "on rank 1: no data"),
        *(
            f"rank 1 failed: AssertionError: {text}"
            for text in ("bad batch", "wrong result", "plainly wrong", "left a mess")
        ),
    ):
        assert expected in run.text


LOST = f"""{GROUP}
from pytest_opprof.torchrun import watchdog
watchdog.SILENT_S = 2 if PLANT == "die" else 30

def test_step(opprof):
    for n in opprof.steps():
        if RANK and n == 2 and PLANT == "raise":
            raise ValueError("bad batch")
        if PLANT == "raise":
            dist.barrier()
        elif RANK and n == 2:
            os.kill(os.getpid(), 9)

def test_later():
    pass
"""


@pytest.mark.slow
def test_a_rank_that_raises_while_another_is_in_a_collective(project):
    project.write(LOST)
    run = run_job(project, "--opprof", "--opprof-replica-timeout=2.5", PLANT="raise")
    assert (run.statuses, run.complete) == ([2, 2], False)
    assert "rank 1 failed (ValueError: bad batch), and waited" in run.text
    assert "1 failed in" in run.text


def test_a_rank_that_dies_where_no_launcher_ends_the_others(project):
    project.write(LOST)
    run = run_job(project, "--opprof-work-only", PLANT="die")
    assert (run.statuses, run.complete) == ([2, -9], False)
    assert "rank 1 has given no sign of life" in run.text
    assert run.results["test_step"]["verdict"] == "unmeasured"


def test_ranks_must_collect_the_same_tests(project):
    project.write(f"{GROUP}\n@pytest.mark.parametrize('n', range(RANK + 1))\ndef test_it(n): pass")
    run = run_job(project, "--opprof")
    assert run.statuses == [pytest.ExitCode.USAGE_ERROR] * 2
    assert "rank 1 collected 2 tests, and rank 0 1 test" in run.text


def test_a_paired_run_is_refused(project):
    run = project.run("--opprof-against=main", TORCHELASTIC_RUN_ID="job", WORLD_SIZE=2, RANK=0)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert "Run --opprof-update on the old code" in run.text


PEER = """
import contextlib, multiprocessing
import torch.distributed as dist

def join_group(rank, file):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    return lambda: (spend(100_000), ddp(torch.ones(8, 64)).sum().backward())

def follow(file):
    step = join_group(1, file)
    with contextlib.suppress(RuntimeError):  # rank 0 has left
        while True:
            step()

@pytest.fixture
def ddp_step(tmp_path):
    peer = multiprocessing.get_context("fork").Process(target=follow, args=[tmp_path / "group"])
    peer.start()
    yield join_group(0, tmp_path / "group")
    peer.kill()
    dist.destroy_process_group()

def test_ddp(opprof, ddp_step):
    opprof(ddp_step)
"""


def test_a_peer_that_a_fixture_starts(project):
    project.write(PEER)
    result = project.update(subprocess=True, runs=2).only
    assert (result["stored"], result["processes"]) == (True, 2)
    assert (result["collectives"], result["collective_bytes"]) == (1, 4 * 65 * 64)
    assert "this is one of 2 ranks" in str(result["notes"])
    assert b'"ranks"' not in project.baseline_file("test_ddp.json").read_bytes()


def test_ranks_that_another_launcher_has_started(project):
    project.write(f"""{GROUP}
def test_step(opprof): opprof(lambda: (dist.all_reduce(torch.ones(4)), spend(1000)))
""")
    run = run_job(project, "--opprof-update", by_torchrun=False)
    assert (run.statuses, run.results["test_step"]["processes"]) == ([0, 0], 2)
    assert "Set those too" in project.check(RANK=0, WORLD_SIZE=2).text
