"""The accelerator path, against a stand-in."""

import shutil
from pathlib import Path

import pytest


@pytest.fixture
def gpu(project):
    shutil.copy(Path(__file__).with_name("fake_gpu.py"), project.path)
    project.pytester.makeconftest("""
        import fake_gpu, fake_time

        def pytest_configure(config):
            fake_time.pytest_configure(config)
            fake_gpu.pytest_configure(config)
    """)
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
    result = gpu.check(DELAY_US=900).only
    assert (result["verdict"], result["metric"]) == ("regressed", "wall_us")
    assert result["time_us"] == result["baseline_us"]


def test_lost_kernels_are_never_a_speed_up(gpu):
    """Field case."""
    gpu.write(STEP)
    gpu.update()
    result = gpu.check(LOST=1).only
    assert (result["verdict"], result["time_us"]) == ("unmeasured", None)
    assert "lost the kernels" in result["reason"]


def test_a_step_that_leaves_the_gpu_alone_is_a_cpu_step(gpu):
    gpu.write("""
        def test_step(opprof):
            opprof.measure(lambda: spend(100), name="found")
            opprof.measure(lambda: spend(100), name="named", device="cuda")
    """)
    found, named = gpu.check().results
    assert (found["device"], found["verdict"], named["verdict"]) == ("cpu", "new", "unmeasured")
