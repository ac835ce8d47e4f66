"""The opprof command."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from trace_samples import ascend, kineto, launched, process, save, swimlane, x

from pytest_opprof.cli import main


@pytest.fixture
def opprof(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*args, **files):
        for name, content in files.items():
            save(tmp_path / name, content)
        return main(args), *capsys.readouterr()

    return run


def test_summary_in_words(opprof):
    status, out, _ = opprof("summary", "a", a=kineto())
    assert (status, out.splitlines()[0]) == (
        0,
        "cuda, Example GPU: 6 kernels in 1.2 ms; busy 1.2 ms, idle 5 us",
    )
    assert "No findings." in out
    assert "\x1b" not in opprof("summary", "a", a=launched("\x1b[2J", 0, 5, 5, 1))[1]


def test_the_summary_of_a_cpu_trace_lists_operators_by_their_own_time(opprof):
    rows = [
        x("aten::linear", "cpu_op", 0, 100),
        x("aten::addmm", "cpu_op", 10, 70),
        x("aten::sum", "cpu_op", 200, 20),
        x("aten::sum", "cpu_op", 205, 10),
    ]
    assert json.loads(opprof("summary", "a", "--json", a=rows)[1])["operators"] == [
        {"name": "aten::addmm", "calls": 1, "self_us": 70, "time_us": 70},
        {"name": "aten::linear", "calls": 1, "self_us": 30, "time_us": 100},
        {"name": "aten::sum", "calls": 2, "self_us": 20, "time_us": 20},
    ]
    assert "1 70 us 58% 70 us aten::addmm" in " ".join(opprof("summary", "a")[1].split())


def test_summary_imports_nothing_heavy(tmp_path):
    code = "import sys; from pytest_opprof.cli import main; main(); print(*sys.modules)"
    command = [sys.executable, "-c", code, "summary", save(tmp_path / "a", kineto())]
    words = set(subprocess.check_output(command, text=True).split())
    assert "pytest_opprof.cli" in words
    assert not words & {"torch", "pytest", "scipy", "numpy", "jinja2"}
    others = ("headroom", "history", "judge", "oldcode", "baselines", "doctor")
    assert not words & {f"pytest_opprof.{part}" for part in others}


@pytest.mark.parametrize(
    ("gemm_us", "status", "verdict"),
    [(300, 0, "unchanged"), (450, 1, "regressed"), (150, 0, "improved")],
)
def test_diff(opprof, gemm_us, status, verdict):
    found = opprof("diff", "a", "b", "--json", a=kineto(), b=kineto(gemm_us=gemm_us))
    (result,) = json.loads(found[1])["results"]
    assert (found[0], result["verdict"], result["time_us"]) == (status, verdict, gemm_us + 100)


def test_diff_names_the_operator_or_else_the_kernel(opprof, tmp_path):
    out = opprof("diff", "a", "b", "--html=out/r.html", a=kineto(), b=kineto(gemm_us=450))[1]
    assert "aten::mm [64, 32]   +150 us" in out.splitlines()[1]
    assert (tmp_path / "out/r.html").read_text().count("application/gzip") == 2
    old, new = (swimlane([(1, 0, 50, "add"), (1, 60, us, "exp")]) for us in (50, 150))
    status, out, _ = opprof("diff", "a", "b", a=old, b=new)
    assert (status, out.splitlines()[1].split()[:2]) == (1, ["exp", "+100"])
    assert "too few steps for statistics" in out


def test_one_step_cannot_prove_a_small_change(opprof):
    status, out, _ = opprof("diff", "a", "b", a=kineto(1), b=kineto(1, gemm_us=350))
    assert (status, out.split(":")[0]) == (0, "inconclusive")
    assert "too few steps for statistics" in out


def test_lost_kernels_are_neither_a_pass_nor_a_speed_up(opprof):
    lost = [row for row in kineto()["traceEvents"] if row["name"] != "gemm"]
    status, out, err = opprof("diff", "a", "b", a=kineto(), b=lost)
    assert (status, out.split(":")[0]) == (2, "unmeasured")
    assert "lost the kernels of 3 launches" in err


def test_report(opprof, tmp_path):
    idle = [*launched("a", 0, 5, 50, 1), *launched("b", 900, 905, 50, 2)]
    assert (
        opprof(
            "report", "a", "b", "c", "--html", "r.html", a=kineto(), b=idle, c=[x("f", "", 0, 1)]
        )[0]
        == 0
    )
    page = (tmp_path / "r.html").read_text()
    assert "the host had not launched the next task" in page
    assert "Nothing could be compared" not in page


def test_a_report_has_no_host_name_and_nobodys_home(opprof, tmp_path):
    name = "gpubox_4242.1736408883000000000.pt.trace.json"
    opprof("report", name, "--html=r.html", **{name: launched("/home/ada/k.cu", 0, 5, 5, 1)})
    page = (tmp_path / "r.html").read_text()
    assert "~/k.cu" in page
    assert "gpubox" not in page


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["summary", "missing"], "missing: No such file"),
        (["summary", "."], "holds none of"),
        (["diff", "a", "bad"], "bad: it is neither"),
        (["report", "a", "--html", "a"], "would overwrite"),
        (["report", "a", "--html", "a/r.html"], "a/r.html: "),
        (["trend", "a", "--format=bencher"], "not a file from --opprof-json"),
    ],
)
def test_bad_input_exits_2(opprof, args, cause):
    status, out, err = opprof(*args, a=kineto(), bad="hello")
    assert (status, out) == (2, "")
    assert cause in err


def test_trends_follow_the_documented_formats_and_leave_out_what_was_not_measured(project, capsys):
    project.write("""
        def test_step(opprof):
            x = torch.ones(8, 8)
            opprof.measure(lambda: (spend(1000), x @ x), name="mm")

        def test_nothing(opprof):
            pass
    """)
    time_us = project.check().results[1]["time_us"]

    def convert(format):
        capsys.readouterr()
        assert main(["trend", "results.json", f"--format={format}"]) == 0
        return json.loads(capsys.readouterr().out)

    assert convert("bencher") == {
        "test_it.py::test_step (mm)": {
            "latency": {"value": pytest.approx(time_us * 1000)},
            "flops": {"value": 1024},
            "peak-bytes": {"value": 256},
            "allocated-bytes": {"value": 256},
        }
    }
    ((label, measures),) = convert("bencher").items()
    assert convert("bencher-v1") == {label: [{"measures": measures}]}
    rows = convert("github-action-benchmark")
    assert rows[0] == {"name": "test_it.py::test_step (mm): time", "unit": "us", "value": time_us}
    assert [set(row) for row in rows] == [{"name", "unit", "value"}] * 4


def test_an_ascend_launch_whose_kernel_is_lost_is_no_speed_up(opprof):
    lost = [row for row in ascend() if row["name"] != "MatMul"]
    status, _, err = opprof("diff", "a", "b", a=ascend(), b=lost)
    assert (status, "lost the kernels of 1 launches" in err) == (2, True)


@pytest.mark.parametrize(
    "rows",
    [
        [x("PyTorch Profiler (0)", "Trace", 0, 50, pid="Spans", tid="PyTorch Profiler")],
        [process(1, "Ascend Hardware"), x("ON", None, 10, 1, pid=1, **{"Task Type": "ON"})],
    ],
)
def test_a_profile_in_which_nothing_ran_is_refused(opprof, rows):
    status, _, err = opprof("diff", "a", "a", a=rows)
    assert (status, "recorded nothing" in err) == (2, True)


def test_a_last_step_that_only_asked_for_an_item_does_not_hide_more_work(opprof):
    def rows(size):
        shapes = {"Input Dims": [[size, 32], [32, 16]], "Input type": ["float", "float"]}
        return [
            x("ProfilerStep#0", "user_annotation", 0, 1000),
            x("aten::mm", "cpu_op", 10, 900, **shapes),
            x("ProfilerStep#1", "user_annotation", 1001, 20),
            x("enumerate(DataLoader)", "user_annotation", 1002, 10),
        ]

    status, out, _ = opprof("diff", "a", "b", "--json", a=rows(64), b=rows(128))
    (result,) = json.loads(out)["results"]
    assert (status, result["metric"], result["time_us"]) == (1, "flops", 1000)


def test_device_time_outside_steps_is_said_and_the_unit_never_changes(opprof):
    rows = kineto()["traceEvents"]
    stray = [*rows, x("stray", "kernel", 9000, 1200, pid=0, tid=7, correlation=999)]
    assert "50% of device time belongs to no step" in opprof("diff", "a", "b", a=rows, b=stray)[1]
    stepless = [row for row in rows if not row["name"].startswith("ProfilerStep")]
    status, _, err = opprof("diff", "b", "a", b=stepless)
    assert (status, "only one of them is divided into steps" in err) == (2, True)


def test_steps_that_replay_a_smaller_graph_are_complete(opprof):
    def rows(small_us):
        for step, kernels_us in enumerate([[small_us]] * 4 + [[100, 100]]):
            at = 1000 * step
            yield x(f"ProfilerStep#{step}", "user_annotation", at, 900)
            yield x("cudaGraphLaunch", "cuda_runtime", at + 1, 2, correlation=step + 1)
            for n, us in enumerate(kernels_us):
                yield x("k", "kernel", at + 9 + 200 * n, us, pid=0, tid=7, correlation=step + 1)

    assert opprof("diff", "a", "b", a=list(rows(100)), b=list(rows(150)))[0] == 1


def test_another_tools_runtime_is_not_taken_for_torchs(opprof):
    rows = [x("Engine::run", "runtime", 0, 9), x("k", "enqueue", 1, 5, pid=2)]
    out = opprof("summary", "a", "--json", "--lanes=process 2", a=rows)[1]
    assert json.loads(out)["kernel_time_us"] == 5


def test_a_thousands_separator_is_not_read_as_a_decimal_comma(opprof):
    status, _, err = opprof("summary", "a", a='Name,Start Time(us),Duration(us)\nA,17.5,"1,234"\n')
    assert (status, "thousands separators" in err) == (2, True)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_a_report_is_written_into_a_special_file_and_not_over_it(opprof, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor() as pool, open(os.open(pipe, os.O_RDWR), "wb") as held_open:
        page = pool.submit(pipe.read_text, "utf-8")
        assert opprof("report", "a", "--html=pipe", a=kineto())[0] == 0
        held_open.close()
        assert "</html>" in page.result()
    assert pipe.is_fifo()


def test_a_closed_pipe_does_not_turn_a_regression_into_a_pass(tmp_path):
    old, new = (save(tmp_path / str(us), kineto(gemm_us=us)) for us in (300, 450))
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as output:
        command = [sys.executable, "-m", "pytest_opprof.cli", "diff", old, new]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"")
