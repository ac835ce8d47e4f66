"""How many processes a measurement gets by default."""

import pytest

from pytest_opprof.runner.replicas import capacity

GIB = 1 << 30

# With WOBBLE, processes differ so much that no number of them gives a clear answer.
UNCLEAR = """
    def test_step(opprof):
        with open("processes", "a+") as file:
            file.write("x")
            number = file.tell()
        opprof(spend, 1000 * setting("SLOW") * (1 - setting("WOBBLE", 0) * (-1) ** number))
"""


@pytest.fixture
def memory(monkeypatch):
    def have(total_bytes, peak_bytes=GIB):
        monkeypatch.setattr(capacity, "_total_bytes", lambda: total_bytes)
        monkeypatch.setattr(capacity, "_peak_bytes", lambda: peak_bytes)

    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
    have(16 * GIB)
    return have


def test_only_a_test_that_may_fail_starts_more_than_three_processes(project, memory):
    project.write(UNCLEAR)
    assert project.update(runs=None).only["processes"] == 9
    for slow, processes in ((1.0, 3), (1.4, 9)):
        (project.path / "processes").unlink()
        result = project.check(runs=None, SLOW=slow, WOBBLE=0.4).only
        assert (result["verdict"], result["processes"]) == ("inconclusive", processes)


def scripted(project, **factors):
    """Checks tests whose step takes each factor of its baseline in turn, process by process."""
    project.write(f"""
        @pytest.mark.parametrize("name", {list(factors)})
        def test_step(opprof, name):
            with open(name, "a+") as file:
                file.write("x")
                number = file.tell() - 1
            factors = {factors}[name] if setting("CHECK", 0) else [1]
            opprof(spend, 1000 * factors[min(number, len(factors) - 1)])
    """)
    project.update(runs=5)
    for name in factors:
        (project.path / name).unlink()
    results = {one["test"]: one for one in project.check(runs=None, CHECK=1).results}
    ordered = (results[f"test_it.py::test_step[{name}]"] for name in factors)
    return [(one["verdict"], one["processes"]) for one in ordered]


def test_a_slow_first_process_alone_starts_no_more_than_three(project, memory):
    assert scripted(project, once=[1.6, 1.0]) == [("inconclusive", 3)]


def test_running_processes_go_to_the_tests_that_they_may_clear(project, memory):
    starter, near, far = scripted(
        project, starter=[1.2, 1.1, 1.15, 0.8], near=[1.07, 1.07, 1.07, 1.0], far=[0.7, 1.3, 1.0]
    )
    assert starter[1] > 3
    assert near[0] == "unchanged"
    assert near[1] > 3
    assert far == ("inconclusive", 3)


@pytest.mark.parametrize(
    ("total_bytes", "peak_bytes", "workers", "expected"),
    [
        (16 * GIB, GIB, 1, True),
        (8 * GIB, GIB, 1, False),
        (16 * GIB, GIB, 2, False),
        (0, 0, 1, False),
    ],
)
def test_nine_processes_must_fit(memory, monkeypatch, total_bytes, peak_bytes, workers, expected):
    memory(total_bytes, peak_bytes)
    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", str(workers))
    assert capacity._has_room_for(9) == expected


def test_a_slow_step_gets_five_processes(project, memory):
    project.write("def test_step(opprof): opprof(spend, 300_000)")
    assert project.update(runs=None).only["processes"] == 5
