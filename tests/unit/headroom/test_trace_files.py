import json

import pytest
from trace_samples import launched, save, x

from pytest_opprof.cli import main
from pytest_opprof.headroom.published_peaks import published_peaks

A100 = "NVIDIA A100-SXM4-80GB"
PRODUCT = {"Input Dims": [[4096, 4096]] * 2, "Input type": ["float"] * 2}
PRODUCT_FLOPS = 2 * 4096**3


@pytest.fixture
def trace(tmp_path):
    def trace(device=A100, kernel="sgemm", inputs=PRODUCT, more=()):
        rows = [
            x("ProfilerStep#0", "user_annotation", 0, 20_000),
            x("aten::mm", "cpu_op", 10, 20, **inputs),
            *launched(kernel, 15, 100, 10_000, 1),
            *more,
        ]
        content = {"deviceProperties": [{"id": 0, "name": device}], "traceEvents": rows}
        return str(save(tmp_path / "trace.json", content))

    return trace


@pytest.fixture
def headroom(capsys):
    def headroom(path, *flags):
        assert main(["summary", path, "--json", *(flags or ["--headroom"])]) == 0
        return json.loads(capsys.readouterr().out)["headroom"]

    return headroom


@pytest.mark.parametrize(("kernel", "peak"), [("sgemm", 19.5e12), ("xmma_gemm_tf32f32", 156e12)])
def test_a_known_card_needs_no_flags(trace, headroom, kernel, peak):
    found = headroom(trace(kernel=kernel))
    assert found["limit_us"] == pytest.approx(1e6 * PRODUCT_FLOPS / peak)
    assert found["fraction"] == pytest.approx(found["limit_us"] / 20_000)
    places = [(one["op"], one["bound"], one["gain_us"]) for one in found["places"]]
    assert places == [
        ("device idle", "overhead", 10_000),
        ("aten::mm", "compute", pytest.approx(10_000 - found["limit_us"])),
    ]


@pytest.mark.parametrize(
    "device", ["NVIDIA H100 PCIe", "NVIDIA H200 NVL", "NVIDIA GB200", f"{A100} MIG 1g.10gb", ""]
)
def test_a_similar_name_is_not_taken_for_a_known_card(device):
    assert published_peaks(device) is None


def test_flags_give_or_replace_the_peaks(trace, headroom):
    unknown = headroom(trace("Example GPU"))
    assert unknown["fraction"] is None
    assert "--peak-tflops and --peak-gb-per-s" in unknown["notes"][0]
    given = headroom(trace("Example GPU"), "--peak-tflops=100", "--peak-gb-per-s=500")
    assert given["peaks"] == {"flops_per_s": {"float32": 1e14}, "bytes_per_s": 5e11}
    replaced = headroom(trace(), "--peak-tflops=float32=50", "--peak-tflops=100")
    assert replaced["peaks"] == {"flops_per_s": {"float32": 5e13}, "bytes_per_s": 2.039e12}


@pytest.mark.parametrize("value", ["0", "-1", "nan", "312e12", "fast", "fp32=3"])
def test_a_bad_peak_is_refused(trace, capsys, value):
    with pytest.raises(SystemExit, match="2"):
        main(["summary", trace(), f"--peak-tflops={value}"])
    assert "argument --peak-tflops" in capsys.readouterr().err


def test_a_trace_without_shapes_has_no_limit(trace, headroom):
    found = headroom(trace(inputs={}))
    assert found["limit_us"] is None
    assert "record_shapes=True" in found["notes"][0]


@pytest.mark.parametrize("shapes", [[], [[]], [[-1, 2], [2, 3]], [[[1], 2], [2]], [[0, 0], [0, 0]]])
def test_odd_shapes_do_no_harm(trace, headroom, shapes):
    inputs = {"Input Dims": shapes, "Input type": ["float"] * len(shapes)}
    add = [x("aten::add", "cpu_op", 40, 20, **inputs), *launched("add", 45, 11_000, 5, 2)]
    assert (headroom(trace(inputs=inputs, more=add))["fraction"] or 0) < 0.01


def test_device_work_with_no_model_is_listed(trace, headroom):
    more = [
        x("aten::copy_", "cpu_op", 40, 20, **PRODUCT),
        *launched("Memcpy HtoD", 45, 11_000, 3000, 2, cat="gpu_memcpy"),
        *launched("my_triton_kernel", 70, 15_000, 1000, 3),
    ]
    assert headroom(trace(more=more))["unmodelled"] == [
        {"op": "copies between host and device", "time_us": pytest.approx(3000)},
        {"op": "kernels launched outside an operator", "time_us": pytest.approx(1000)},
    ]


@pytest.mark.parametrize(("ops", "kinds"), [(["sum"] * 8, ["syncs"]), (["sum", "max"] * 4, [])])
def test_a_loop_that_waits_for_the_device(trace, headroom, ops, kinds):
    more = []
    for number, op in enumerate(ops, 11):
        at = 1000 * number
        more += [x(f"aten::{op}", "cpu_op", at, 20), *launched(op, at + 5, at + 20, 5, number)]
        more += [x("aten::item", "cpu_op", at + 30, 900)]
        more += [x("cudaStreamSynchronize", "cuda_runtime", at + 40, 800)]
    assert [one["kind"] for one in headroom(trace(more=more))["remedies"]] == kinds


def test_the_text_and_the_report(trace, capsys, tmp_path):
    main(["summary", trace()])
    assert "headroom" not in capsys.readouterr().out
    main(["summary", trace(), "--headroom"])
    assert "the hardware needs 7.05 ms: 35% of its limit" in capsys.readouterr().out
    page = tmp_path / "report.html"
    main(["report", trace(f"<i>{A100}"), "--headroom", f"--html={page}"])
    assert page.read_text().count('<circle class="compute"') == 1
    assert "<i>NVIDIA" not in page.read_text()
