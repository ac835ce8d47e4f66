"""Folders with one trace for each rank."""

import gc
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from trace_samples import KERNEL_TABLE, ascend, flow, job, rank_trace, save, save_job, stamp, x

from pytest_opprof.cli import main
from pytest_opprof.commands import trace_commands
from pytest_opprof.lanes.stragglers import Call, match
from pytest_opprof.traces.events import Trace


@pytest.fixture
def opprof(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*args, **folders):
        for name, traces in folders.items():
            save_job(tmp_path / name, traces)
        status, (out, err) = main(args), capsys.readouterr()
        return status, json.loads(out) if "--json" in args and out else " ".join(out.split()), err

    return run


def column(found, key):
    return [rank[key] for rank in found["ranks"]]


@pytest.mark.parametrize(
    ("backend", "name"), [("nccl", "nccl:allreduce"), ("gloo", "gloo:all_reduce")]
)
def test_totals_the_straggler_and_each_collectives_split(opprof, backend, name):
    found = opprof("summary", "a", "--json", a=job([0, 700, 100], backend=backend))[1]
    assert (found["straggler"], found["rank"], column(found, "rank")) == (1, 1, [0, 1, 2])
    assert column(found, "waiting_us") == [2100, 0, 1800]
    assert column(found, "transfer_us") == [600] * 3
    assert column(found, "communication_us") == [2700, 600, 2400]
    assert column(found, "others_wait_us") == [0, 1950, 0]
    assert (column(found, "compute_us"), column(found, "step_us")) == ([900] * 3, [1700] * 3)
    (collective,) = found["collective_times"]
    assert list(collective.values()) == [name, 1024, [0, 1, 2], 3, 1950, 600, 1]
    assert found["notes"] == []
    assert "Rank 1 is the straggler: the others wait 1.95 ms" in opprof("summary", "a")[1]


def test_some_rank_is_always_last_and_that_is_no_straggler(opprof):
    assert opprof("summary", "a", "--json", a=job([0, 20]))[1]["straggler"] is None


def test_clocks_that_disagree_change_no_figure(opprof):
    ranks = [rank_trace(rank, [0, 700], clock_us=rank * 10**7) for rank in (0, 1)]
    found = opprof("summary", "a", "--json", a=ranks)[1]
    assert (found["straggler"], column(found, "waiting_us")) == (1, [2100, 0])
    assert "clocks disagree" in found["notes"][0]


def test_each_process_group_waits_for_its_own_ranks(opprof):
    ranks = job([0, 0], world_size=8) + job([0, 700], world_size=8)
    for rank in (2, 3):
        ranks[rank]["distributedInfo"]["rank"] = rank
        for row in ranks[rank]["traceEvents"]:
            row["args"]["Process Group Name"] = "1" if row["name"].startswith("nccl") else None
    found = opprof("summary", "a", "--json", a=ranks)[1]
    assert column(found, "waiting_us") == [0, 0, 2100, 0]
    assert [one["ranks"] for one in found["collective_times"]] == [[2, 3], [0, 1]]
    assert "holds 4 of the job's 8 ranks" in found["notes"][0]


def test_calls_that_cannot_be_the_same_collective_are_not_split(opprof):
    ranks = job([600, 600], backend="gloo")
    for rank, trace in enumerate(ranks):
        trace["traceEvents"] += [
            x("gloo:send", "user_annotation", 700, 10 + rank),
            x("gloo:barrier", "user_annotation", 100 + 700 * rank, 10 + 50 * rank),
            x("gloo:all_gather", "user_annotation", 10 + 700 * rank, 700),  # end to end
            *[x("gloo:broadcast", "user_annotation", 900, 5)] * (1 + rank),
        ]
    found = opprof("summary", "a", "--json", a=ranks)[1]
    assert (column(found, "waiting_us"), column(found, "transfer_us")) == ([0, 0], [600, 600])
    assert found["notes"][0].startswith("9 of 15 communication calls")


@given(
    st.lists(st.lists(st.integers(0, 10**7), min_size=3, max_size=3), min_size=1, max_size=6),
    st.lists(st.integers(0, 10**12), min_size=3, max_size=3),
)
def test_any_lateness_and_any_clocks_give_the_true_transfer(rounds, clocks_ns):
    calls = {
        rank: [
            Call(rank, "all_reduce", "", 1, "", start_ns, max(late_ns) - late_ns[rank] + 1000)
            for number, late_ns in enumerate(rounds)
            for start_ns in [number * 10**8 + late_ns[rank] + 10**10 * clock_ns]
        ]
        for rank, clock_ns in enumerate(clocks_ns)
    }
    assert [one.last.dur_ns for one in match(calls)[0]] == [1000] * len(rounds)


def test_ascend_ranks_are_told_by_their_settings_and_may_differ_in_format(opprof, tmp_path):
    late = KERNEL_TABLE.replace(f"{stamp(205)}\t,50", f"{stamp(235)}\t,20")
    timeline = ascend() + flow("async_npu", 3, (100, 100, stamp(10)), (9, 0, stamp(205)))
    for rank, (name, content) in enumerate(
        [("trace_view.json", timeline), ("kernel_details.csv", late)]
    ):
        output = tmp_path / f"a/box_{9 - rank}_ascend_pt/ASCEND_PROFILER_OUTPUT"
        output.mkdir(parents=True)
        save(output / name, content)
        save(output.parent / f"profiler_info_{rank}.json", {})
    found = opprof("summary", "a", "--json")[1]
    assert (column(found, "waiting_us"), column(found, "transfer_us")) == ([30, 0], [20, 20])
    assert found["kernels"][0] == {
        "name": "hcom_allReduce",
        "calls": 1,
        "time_us": 20,
        "collective": True,
    }
    assert found["kernel_count"] == 2


def test_files_of_any_name_are_ranks_and_other_json_is_not(opprof, tmp_path):
    (tmp_path / "a").mkdir()
    first, second = job([0, 700])
    del second["distributedInfo"]
    save(tmp_path / "a/trace.json.gz", gzip.compress(json.dumps(first).encode()))
    save(tmp_path / "a/rank-1.json", json.dumps(second).encode("utf-16"))
    save(tmp_path / "a/config.json", {"rank": 5})
    found = opprof("summary", "a", "--json")[1]
    assert (column(found, "file"), found["straggler"]) == (["trace.json.gz", "rank-1.json"], 1)


@pytest.mark.parametrize(
    ("third", "cause"),
    [
        (rank_trace(1, [0, 0]), "holds 2 traces of rank 1"),
        ([x("aten::mm", "cpu_op", 0, 1)], "does not say which rank"),
        ("", "97.1736408883000000000.pt.trace.json does not say which rank"),
        (json.dumps(rank_trace(2, [0, 0, 0]))[:-300], "truncated"),
    ],
    ids=["twice", "nameless", "empty", "truncated"],
)
def test_no_rank_is_left_out_silently(opprof, third, cause):
    status, out, err = opprof("summary", "a", a=[*job([0, 0]), third])
    assert (status, out, cause in err) == (2, "", True)


def test_a_diff_names_the_rank_that_became_late(opprof):
    status, found, _ = opprof("diff", "a", "b", "--json", a=job([0, 0, 0]), b=job([0, 0, 700]))
    (result,) = found["results"]
    assert (status, result["straggler"], result["wall_us"]) == (1, 2, 1700)
    # Its own kernels are no slower, but a step's time is the slowest rank's.
    assert (result["time_us"], result["baseline_us"]) == (1200, 500)
    assert result["causes"][0] == (
        "rank 2 is the straggler: the others wait 700 us a step for it, was 0 us"
    )
    assert column(result, "waiting_us") == [2100, 2100, 0]
    assert [rank["waiting_us"] for rank in result["baseline_ranks"]] == [0, 0, 0]
    assert opprof("diff", "b", "b")[0] == 0


def test_a_diff_sees_more_work_on_any_one_rank(opprof):
    more = [rank_trace(0, [0, 0]), rank_trace(1, [0, 0], size=128)]
    status, out, _ = opprof("diff", "a", "b", a=job([0, 0]), b=more)
    assert (status, out.startswith("regressed: on rank 1, FLOPs")) == (1, True)


def test_a_diff_fails_an_extra_collective_however_short(opprof):
    more = job([0, 0], backend="gloo")
    for trace in more:
        extra = (x("gloo:barrier", "user_annotation", 1010 * n + 700, 5) for n in range(3))
        trace["traceEvents"] += extra
    status, found, _ = opprof("diff", "a", "b", "--json", a=job([0, 0], backend="gloo"), b=more)
    (result,) = found["results"]
    assert (status, result["metric"], result["collectives"]) == (1, "collectives", 2)
    assert [(one["op"], one["delta_calls"]) for one in result["culprits"]] == [("gloo:barrier", 1)]


def test_a_diff_refuses_other_ranks_and_a_rank_that_lost_its_kernels(opprof):
    status, _, err = opprof("diff", "a", "b", a=job([0, 0]), b=job([0, 0, 0]))
    assert (status, "a holds ranks 0, 1, and b holds ranks 0 to 2" in err) == (2, True)
    lost = job([0, 0])
    lost[1]["traceEvents"] = [row for row in lost[1]["traceEvents"] if row["name"] != "gemm"]
    status, _, err = opprof("diff", "a", "c", c=lost)
    assert (status, "on rank 1, the profiler lost the kernels" in err) == (2, True)


def test_a_report_does_not_overwrite_a_ranks_trace(opprof):
    target = "a/gpubox_99.1736408883000000000.pt.trace.json"
    assert "would overwrite" in opprof("report", "a", "--html", target, a=job([0, 0]))[2]


@pytest.mark.parametrize(
    "command", ["summary a", "diff a a --html=r.html", "report a --html=r.html"]
)
def test_one_rank_is_in_memory_at_a_time(opprof, monkeypatch, command):
    read_trace, held = trace_commands.read_trace, []

    def counting(*args):
        held.append(sum(type(one) is Trace and "read" in one.notes for one in gc.get_objects()))
        trace = read_trace(*args)
        trace.notes.append("read")
        return trace

    monkeypatch.setattr(trace_commands, "read_trace", counting)
    gc.freeze()  # so that only this test's objects are looked through
    try:
        assert opprof(*command.split(), a=job([0, 0, 0, 700]))[0] == 0
    finally:
        gc.unfreeze()
    assert (len(held) > 4, max(held)) == (True, 0)
