"""The opprof command."""

import json
import subprocess
import sys

import pytest
from trace_samples import kineto, launched, save, swimlane, x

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


def test_summary_imports_nothing_heavy(tmp_path):
    code = "import sys; from pytest_opprof.cli import main; main(); print(*sys.modules)"
    command = [sys.executable, "-c", code, "summary", save(tmp_path / "a", kineto())]
    words = set(subprocess.check_output(command, text=True).split())
    assert "pytest_opprof.cli" in words
    assert not words & {"torch", "pytest", "scipy", "numpy", "jinja2"}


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
    rows = convert("github-action-benchmark")
    assert rows[0] == {"name": "test_it.py::test_step (mm): time", "unit": "us", "value": time_us}
    assert [set(row) for row in rows] == [{"name", "unit", "value"}] * 4
