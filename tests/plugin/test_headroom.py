"""--opprof-headroom on a machine whose peaks the test chooses."""

import pytest

from pytest_opprof.headroom import measured_peaks

PRODUCT = """
a = torch.ones(100, 100)

def step():
    spend(1000)
    return a @ a

def test_step(opprof):
    opprof(step)
"""


def test_it_names_the_line_in_the_terminal_the_json_and_the_report(project, monkeypatch):
    # So quick that no real operator comes near it.
    machine = measured_peaks.MeasuredPeaks({"float32": 1e12}, {1: 1e13}, speed=1)
    monkeypatch.setattr(measured_peaks, "measure_peaks", lambda *_, bandwidth: machine)
    monkeypatch.setattr(measured_peaks, "cpu_speed", lambda threads: 1)
    project.write(PRODUCT)
    run = project.run("--opprof-headroom")
    found = run.only["headroom"]
    assert found["limit_us"] == pytest.approx(2)
    assert found["fraction"] == pytest.approx(2 / run.only["time_us"])
    (place,) = (one for one in found["places"] if one["op"] == "aten::matmul")
    assert place["source"] == "test_it.py:10"
    assert "aten::matmul at test_it.py:10" in run.text
    assert "peaks measured on cpu, 1 thread: 1 TFLOP/s in float32" in run.text
    assert "Roofline plot" in (project.path / "reports/opprof.html").read_text()

    monkeypatch.delattr(measured_peaks, "measure_peaks")  # the cache must serve
    assert project.run("--opprof-headroom").only["headroom"]["limit_us"] == pytest.approx(2)
