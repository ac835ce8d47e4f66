"""opprof.load: another tool's trace under budgets and baselines."""

import shutil

from project import SUPPORT
from trace_samples import kineto, save, swimlane

LOAD = """
    @pytest.mark.perf(budget_us=setting("BUDGET_US", 1000))
    def test_step(opprof):
        m = opprof.load("trace.json")
        if opprof.enabled and setting("KERNELS", 0):
            assert m.kernel_count == setting("KERNELS")
"""


def test_a_fixed_file_is_gated_and_never_called_confirmed(project):
    project.write(LOAD)
    save(project.path / "trace.json", kineto())
    stored = project.update(runs=5, KERNELS=2).only
    assert (stored["stored"], stored["processes"], stored["device"]) == (True, 1, "cuda")
    assert (stored["time_us"], stored["flops"]) == (400, 2 * 64 * 32 * 16)
    assert project.check().only["verdict"] == "unchanged"
    assert project.check(BUDGET_US=399).only["verdict"] == "over_budget"
    save(project.path / "trace.json", kineto(gemm_us=500))
    slower = project.check(runs=5).only
    assert (slower["verdict"], slower["culprits"][0]["op"]) == ("regressed", "aten::mm")
    assert "unconfirmed" in slower["reason"]


def test_loading_a_devices_trace_leaves_the_cpu_measurement_its_baseline(project):
    source = "def test_step(opprof):\n    opprof(spend, 1000)\n"
    project.write(source)
    project.update()
    save(project.path / "trace.json", kineto())
    project.write(source + "    opprof.load('trace.json', name='gpu')")
    assert project.check().verdicts == {"test_step": "unchanged", "gpu": "new"}
    project.update()
    assert project.check().verdicts == {"test_step": "unchanged", "gpu": "unchanged"}


def test_one_step_is_said_to_be_too_few(project):
    project.write(LOAD)
    save(project.path / "trace.json", swimlane([(1, 0, 50, "add"), (2, 10, 50, "add")]))
    assert project.update().only["time_us"] == 60
    assert "too few steps for statistics" in project.check().text


def test_a_trace_that_the_test_records_is_recorded_again_in_each_process(project):
    shutil.copy(SUPPORT / "trace_samples.py", project.path)
    project.write("""
        from trace_samples import save, swimlane

        def test_step(opprof, tmp_path):
            task_us = 100 * setting("SLOW") + 0.01 * IN_REPLICA
            opprof.load(save(tmp_path / "trace.json", swimlane([(1, 0, task_us, "add")])))
    """)
    assert project.update(runs=3).only["processes"] == 3
    assert "confirmed in 2 processes" in project.check(runs=3, SLOW=1.5).only["reason"]


def test_a_bad_file_fails_its_test_and_is_not_read_without_the_flag(project):
    project.write(LOAD)
    project.run().outcome.assert_outcomes(passed=1)
    run = project.update()
    assert (run.ret, run.only["verdict"], project.baselines()) == (1, "not_compared", {})
    assert "trace.json: No such file" in run.text


def test_a_refused_traces_host_name_stays_out_of_the_report(project):
    project.write("def test_step(opprof): opprof.load('gpubox_42.1736408883000.pt.trace.json')")
    save(project.path / "gpubox_42.1736408883000.pt.trace.json", "[")
    assert project.check().ret == 1
    page = (project.path / "reports/opprof.html").read_text()
    assert ("worker.1736408883000" in page, "gpubox" in page) == (True, False)


def test_a_paired_run_does_not_call_a_fixed_file_confirmed(project):
    for folder, gemm_us in ((".", 500), ("other", 300)):
        project.write(LOAD, f"{folder}/test_it.py")
        save(project.path / folder / "trace.json", kineto(gemm_us=gemm_us))
    for name in ("conftest.py", "fake_time.py"):
        shutil.copy(project.path / name, project.path / "other")
    result = project.run("--opprof-against=other", "test_it.py", runs=5).only
    assert (result["verdict"], "unconfirmed" in result["reason"]) == ("regressed", True)
