"""The accelerator paths, against stand-ins."""

import multiprocessing
import shutil
import sys
import types

import pytest
import torch
from project import SUPPORT

from pytest_opprof.record.devices import find_device, release_memory


@pytest.fixture
def gpu(project, monkeypatch):
    for name in ("fake_gpu", "fake_npu", "trace_samples"):
        shutil.copy(SUPPORT / f"{name}.py", project.path)
        monkeypatch.delitem(sys.modules, name, raising=False)
    project.pytester.makeconftest(
        "from fake_gpu import pytest_configure\nfrom fake_time import pytest_collection_finish"
    )
    return project


STEP = """
    from fake_gpu import kernel

    def test_step(opprof):
        def step():
            kernel(300 * setting("SLOW"))
            spend(setting("DELAY_US", 100))
            kernel(500, lost=setting("LOST", 0))
        opprof.measure(step, setup=lambda: kernel(9000))
"""


def test_device_time_is_the_steps_own_kernels(gpu):
    gpu.write(STEP)
    result = gpu.update().only
    assert (result["device"], result["time_us"], result["kernel_count"]) == ("cuda", 800, 2)
    assert (result["wall_us"], result["syncs"]) == (pytest.approx(900, rel=0.01), 0)
    assert "fake-gpu" in next(iter(gpu.baselines()))
    slower = gpu.check(SLOW=2, runs=2).only
    assert (slower["verdict"], slower["metric"], slower["time_us"]) == (
        "regressed",
        "time_us",
        1100,
    )


def test_a_delay_between_launches_is_caught_by_wall_time(gpu):
    """Field case."""
    gpu.write(STEP)
    gpu.update()
    run = gpu.check(DELAY_US=900)
    run.outcome.stdout.fnmatch_lines(["regressed  wall 1.7 ms  wall 900 us  +89% *"])
    result = run.only
    assert (result["verdict"], result["metric"]) == ("regressed", "wall_us")
    assert result["time_us"] == result["baseline_us"]


def test_stored_times_clear_no_changed_code_since_cards_of_one_model_differ(gpu):
    source = "from fake_gpu import kernel\ndef test_step(opprof):"
    source += " opprof(kernel, {} * setting('CARD_US'))"
    gpu.write(source.format(1))
    gpu.update(CARD_US=1090)
    gpu.write(source.format(1.15))
    result = gpu.check(runs=2, CARD_US=1000).only
    assert (result["verdict"], result["compared_with"]) == ("regressed", "source")


LARGE = """
    from fake_gpu import Memory, kernel
    {at_import}
    @pytest.fixture(scope="module")
    def model(): return Memory({share})
    def test_step(opprof, model):
        held = {in_test}
        opprof(kernel, {time_us})
"""


@pytest.mark.parametrize(
    ("share", "in_test", "settings"),
    [(25, 0, {}), (60, 0, {}), (0, "Memory(60)", {}), (60, 0, {"SILENT": 1})],
    ids=["three copies fit", "in a fixture", "in the test", "the card does not say"],
)
@pytest.mark.slow(but_first_case=True)
def test_a_large_model_is_compared_and_leaves_the_next_test_its_memory(
    gpu, tmp_path, share, in_test, settings
):
    def write(time_us):
        gpu.write(LARGE.format(at_import="", share=share, in_test=in_test, time_us=time_us))

    settings = {"CARD": tmp_path, "runs": 2, "subprocess": True, **settings}
    write(1000)
    gpu.write("from fake_gpu import Memory\ndef test_next(): Memory(60)", "test_next.py")
    assert gpu.update("--opprof-strict", **settings).only["processes"] == 2
    write(1150)
    run = gpu.check(**settings)
    assert (run.only["verdict"], run.only["compared_with"]) == ("regressed", "source")
    run.outcome.assert_outcomes(failed=1, passed=1)


def test_a_model_that_cannot_be_released_is_judged_by_its_one_process(gpu, tmp_path):
    source = LARGE.replace("{at_import}", "weights = Memory(60)")
    gpu.write(source.format(share=0, in_test=0, time_us=1000))
    gpu.update(CARD=tmp_path, subprocess=True)
    gpu.write(source.format(share=0, in_test=0, time_us=1300))
    result = gpu.check(runs=None, CARD=tmp_path, subprocess=True).only
    assert (result["verdict"], "has no room" in result["reason"]) == ("regressed", True)


def test_waiting_for_peers_is_not_busy_time(gpu):
    gpu.write("""
        from fake_gpu import kernel
        def test_step(opprof): opprof(lambda: (kernel(300), kernel(900, name="ncclDevKernel_Sum")))
    """)
    result = gpu.check().only
    assert (result["time_us"], result["wall_us"]) == (300, pytest.approx(1200, rel=0.01))


@pytest.mark.parametrize(
    ("step", "settings"),
    [("Graph([5, 5]).replay", {}), ("lambda: kernel(5)", {"ALLOCATOR": "cudaMallocAsync"})],
)
def test_memory_that_the_profiler_cannot_see_keeps_no_budget(gpu, step, settings):
    gpu.write(f"""
        from fake_gpu import Graph, kernel
        def test_step(opprof): opprof.measure({step}, budget_peak_bytes=1000)
    """)
    result = gpu.check(**settings).only
    assert (result["verdict"], result["peak_bytes"]) == ("not_compared", None)


def test_a_result_with_a_graph_is_not_kept_while_more_steps_run(gpu):
    gpu.write("""
        import weakref
        from fake_gpu import kernel
        class OnDevice(torch.Tensor):
            device = torch.device("cuda")
        results = []
        def step():
            assert not any(earlier() is not None for earlier in results)
            kernel(300)
            result = torch.ones(1, requires_grad=True).neg().as_subclass(OnDevice)
            results.append(weakref.ref(result))
            return result
        def test_step(opprof): opprof(step).backward()
    """)
    assert gpu.check().ret == 0


def test_lost_kernels_are_never_a_speed_up(gpu):
    """Field case."""
    gpu.write(STEP)
    gpu.update()
    result = gpu.check(LOST=1).only
    assert (result["verdict"], result["time_us"]) == ("not_compared", None)
    assert "lost the kernels" in result["reason"]


@pytest.mark.parametrize("mode", ["--opprof", "--opprof-against=HEAD"])
def test_a_step_that_has_fallen_back_to_the_cpu_is_not_a_new_test(gpu, mode):
    gpu.write(STEP)
    gpu.update()
    gpu.commit()
    gpu.write("def test_step(opprof): opprof(spend, 100)")
    run = gpu.run(mode)
    assert (run.ret, run.only["verdict"]) == (1, "not_compared")
    assert "used to run on cuda" in run.only["reason"]


def test_a_step_that_leaves_the_gpu_alone_is_a_cpu_step(gpu):
    gpu.write("""
        def test_step(opprof):
            opprof.measure(lambda: spend(100), name="found")
            opprof.measure(lambda: spend(100), name="named", device="cuda")
    """)
    found, named = gpu.check().results
    assert (found["device"], found["verdict"], named["verdict"]) == ("cpu", "new", "unmeasured")


@pytest.mark.parametrize(
    ("bad_profiles", "verdict", "profiles"), [(1, "new", 4), (9, "unmeasured", 7)]
)
def test_a_profile_that_lost_kernels_is_retried(gpu, bad_profiles, verdict, profiles):
    """Field case."""
    gpu.write(f"""
        from fake_gpu import card, kernel

        def test_step(opprof):
            opprof(lambda: (kernel(300), kernel(500, lost=card.profiles < {bad_profiles})))
            assert card.profiles == {profiles}
    """)
    run = gpu.check()
    assert (run.ret, run.only["verdict"]) == (0, verdict)
    assert run.only["time_us"] == (800 if verdict == "new" else None)


@pytest.mark.parametrize("device", ["xpu", "mtia", "hpu", "privateuseone", "npu", "mps"])
@pytest.mark.slow(but_first_case=True)
def test_other_devices_are_found_and_gated(gpu, device):
    gpu.write(STEP)
    result = gpu.update(FAKE_DEVICE=device).only
    time_us = pytest.approx(900, rel=0.01) if device in ("mps", "hpu") else 800
    assert (result["device"], result["time_us"], result["peak_bytes"]) == (device, time_us, None)
    assert gpu.check(FAKE_DEVICE=device, SLOW=2).only["verdict"] == "regressed"


@pytest.mark.parametrize(
    ("device", "path", "kernels", "time_us"),
    [
        ("cuda", "cuda/h100_bert_small.json.gz", 60, 307.197),
        ("cuda", "rocm/mi300_bert_small.json.gz", 60, 388.344),
        ("npu", "ascend/level1_rank0_ascend_pt", 187, 8873.757),
    ],
)
@pytest.mark.slow(but_first_case=True)
def test_replayed_recordings(gpu, real_traces, device, path, kernels, time_us):
    gpu.write(f"""
        from fake_gpu import kernel, recorded_kernels_us

        def test_step(opprof):
            times_us = recorded_kernels_us({str(real_traces / path)!r})
            opprof(lambda: [kernel(time_us) for time_us in times_us])
    """)
    result = gpu.check(FAKE_DEVICE=device).only
    assert (result["kernel_count"], result["time_us"]) == (
        kernels,
        pytest.approx(time_us, rel=1e-4),
    )


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("no file", "wrote no file"), ("no bracket", "truncated"), ("no kernels", "no kernel ran")],
)
def test_what_torch_npu_swallows_is_unmeasured(gpu, fault, reason):
    gpu.write(STEP + "    test_step = pytest.mark.perf(device='npu')(test_step)")
    result = gpu.update(FAKE_DEVICE="npu", FAULT=fault).only
    assert (result["verdict"], gpu.baselines()) == ("unmeasured", {})
    assert reason in result["reason"]


def test_torch_npu_gets_its_options_and_leaves_nothing_behind(gpu):
    gpu.write("""
        import fake_npu
        from fake_gpu import kernel

        def test_step(opprof):
            handled = []
            options = {"experimental_config": "level 1", "on_trace_ready": handled.append}
            opprof.measure(lambda: kernel(300), profiler=options)
            assert fake_npu.seen_options == ["level 1", None, "level 1"]
            assert [type(one) for one in handled] == [fake_npu.profile]
    """)
    before = multiprocessing.get_start_method(allow_none=True)
    assert gpu.check(FAKE_DEVICE="npu").ret == 0
    assert multiprocessing.get_start_method(allow_none=True) == before
    assert not list(gpu.path.glob("*_ascend_pt"))


def test_flushing_the_cache_is_in_neither_time(gpu):
    gpu.write("""
        from fake_gpu import card, kernel

        def test_step(opprof):
            opprof.measure(lambda: kernel(300), cold_cache=True)
            assert card.flushes > 30
    """)
    run = gpu.check()
    assert (run.ret, run.only["time_us"], run.only["kernel_count"]) == (0, 300, 1)
    assert run.only["wall_us"] == pytest.approx(300, rel=0.01)


@pytest.mark.parametrize(("later_mhz", "noted"), [(1200, True), (1980, False)])
def test_throttling_is_noted(gpu, later_mhz, noted):
    gpu.write(f"""
        from fake_gpu import card, kernel

        def test_step(opprof):
            for count in opprof.steps():
                kernel(2000)
                card.mhz = {later_mhz} if count > 9 else 1900
    """)
    assert ("clock fell from 1900 to 1200 MHz" in gpu.check().text) == noted


@pytest.mark.parametrize(
    ("device", "variable", "uuids", "expected"),
    [
        ("cuda", "CUDA_VISIBLE_DEVICES", ["c3", "c1"], "cuda-c1"),
        ("cuda", "CUDA_VISIBLE_DEVICES", ["0000-00", "0000-00"], "cuda-5"),
        ("npu", "ASCEND_RT_VISIBLE_DEVICES", ["", ""], "npu-5"),
    ],
)
def test_the_lock_is_named_after_the_physical_device(
    monkeypatch, device, variable, uuids, expected
):
    module = types.SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 2,
        synchronize=lambda device=None: None,
        get_device_properties=lambda index: types.SimpleNamespace(uuid=uuids[index]),
    )
    monkeypatch.setattr(torch, device, module, raising=False)
    monkeypatch.setenv(variable, "3, 5")
    assert find_device(f"{device}:1").lock_name == expected


def test_the_steps_that_count_do_not_depend_on_the_length_of_the_warm_up(gpu):
    gpu.write("""
        from fake_gpu import kernel

        def test_step(opprof):
            for size in opprof.steps(range(1, 500)):
                spend(setting("HOST_US"))
                torch.ones(size, 4) @ torch.ones(4, 4)
                kernel(10 * size)
    """)
    quick, slow = (gpu.check(HOST_US=time_us).only for time_us in (2000, 90_000))
    assert (quick["flops"], quick["time_us"]) == (slow["flops"], slow["time_us"])


def test_a_few_items_that_come_once_are_enough(gpu):
    gpu.write("""
        from fake_gpu import kernel

        def test_step(opprof):
            for _ in opprof.steps(iter(range(30))):
                kernel(300)
    """)
    assert gpu.check().only["time_us"] == 300


def test_our_own_flush_does_not_make_a_cpu_step_a_gpu_step(gpu):
    gpu.write("def test_step(opprof): opprof.measure(lambda: spend(9e4), cold_cache=True)")
    result = gpu.check().only
    assert (result["device"], result["verdict"]) == ("cpu", "new")


def test_the_device_that_holds_the_tensors_is_measured_and_its_cache_released(monkeypatch):
    released = []
    module = types.SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: 0,
        memory_allocated=lambda index: 4096 * index,
        synchronize=lambda device=None: None,
        empty_cache=lambda: released.append(True),
    )
    monkeypatch.setattr(torch, "cuda", module)
    assert find_device(None).torch_name == "cuda:1"
    release_memory()
    assert released == [True]


def test_a_cpu_test_first_leaves_the_gpu_traced(gpu):
    gpu.write("""
        from fake_gpu import kernel

        def test_step(opprof):
            opprof.measure(lambda: spend(100), name="a", device="cpu")
            opprof.measure(lambda: kernel(300), name="b")
    """)
    assert gpu.check().results[1]["time_us"] == 300


@pytest.mark.parametrize("schedule", ["", "warmup=0", "wait=1, repeat=2, skip_first=1"])
def test_many_profiles_lose_no_kernel_of_a_step(gpu, schedule):
    gpu.write(f"""
        from fake_gpu import kernel

        def test_step(opprof):
            for number in range(12):
                opprof.measure(lambda: kernel(300), name=str(number), max_steps=18, {schedule})
    """)
    assert {(one["time_us"], *one["notes"]) for one in gpu.check().results} == {(300,)}


def test_a_project_that_was_ported_with_transfer_to_npu(gpu):
    gpu.write(
        STEP + '        opprof.measure(step, name="named", device="cuda")\n'
        '        opprof.measure(torch.ones(4).neg, name="on the host", device="cpu")'
    )
    results = gpu.check(FAKE_DEVICE="npu", FAULT="transfer_to_npu").results
    assert [(one["device"], one["kernel_count"]) for one in results] == [
        *[("npu", 2)] * 2,
        ("cpu", 1),
    ]
    assert not [note for one in results for note in one["notes"]]


def test_a_kernel_whose_launch_is_not_recorded_counts_and_a_blocking_copy_is_a_sync(gpu):
    gpu.write("""
        from fake_gpu import kernel, runtime_call

        def step():
            kernel(300), kernel(500, call="none"), runtime_call("hipMemcpyWithStream")

        def test_step(opprof):
            opprof.measure(step, setup=lambda: kernel(9000, call="none"))
    """)
    result = gpu.check().only
    assert (result["time_us"], result["kernel_count"], result["syncs"]) == (800, 2, 1)


def test_a_pair_takes_its_profiled_steps_in_turns(gpu):
    source = """
        from fake_gpu import kernel

        def step():
            kernel(TIME_US)
            if IN_REPLICA and torch.autograd._profiler_enabled():
                open(os.environ["LOG"], "a").write("TIME_US ")

        def test_step(opprof): opprof.measure(step, explain=False)
    """
    gpu.write(source.replace("TIME_US", "800"))
    gpu.commit()
    gpu.write(source.replace("TIME_US", "801"))
    gpu.check("--opprof-against=HEAD", LOG=gpu.path / "log")
    last = (gpu.path / "log").read_text().split()[-6:]
    assert [sorted(last[turn : turn + 2]) for turn in (0, 2, 4)] == [["800", "801"]] * 3


@pytest.mark.parametrize("error", ["is busy or unavailable", "See `cudaErrorDevicesUnavailable'"])
@pytest.mark.slow(but_first_case=True)
def test_a_gpu_in_exclusive_mode_is_judged_by_its_one_process(gpu, monkeypatch, error):
    monkeypatch.setenv("ERROR", error)
    gpu.write(STEP)
    run = gpu.update("--opprof-strict", runs=None, FAULT="exclusive")
    assert (run.ret, run.only["stored"], "exclusive mode" in run.text) == (0, True, True)
    gpu.write(STEP + "    # edited")
    result = gpu.check(runs=None, FAULT="exclusive", SLOW=2).only
    assert (result["verdict"], "exclusive mode" in result["reason"]) == ("regressed", True)


def test_a_regions_time_is_that_of_its_kernels(gpu):
    gpu.write("""
    from fake_gpu import kernel
    def test_step(opprof):
        for _ in opprof.steps():
            kernel(700)
            with opprof.region("backward", budget_us=250):
                kernel(300)
    """)
    result = gpu.check().only
    assert (result["metric"], result["regions"][0]["time_us"]) == (
        "region:backward",
        pytest.approx(300, rel=0.02),
    )
