"""Growth with a size."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_opprof.judge.growth import fit_count, fit_time

SWEEP = """
from contextlib import nullcontext
def make_step(n):
    x = torch.ones(n, 4096)
    def step():
        if setting("MASK", 0):
            torch.ones(n, n, dtype=torch.bool).tril()
        spend(5000 + 10 * n ** setting("POWER"))
        return x * 2, torch.ones(100_000)
    return step

def test_step(opprof):
    with opprof.fake_tensors() if setting("FAKE", 0) else nullcontext():
        sizes = [128, 16, 32, 64]
        found = opprof.sweep(make_step, over=sizes, growth_at_most=setting("MOST", 0) or None)
    assert [m.result[0].shape[0] for m in found.values()] == list(found) == sorted(sizes)
"""


@pytest.mark.parametrize("fake", [0, 1])
@pytest.mark.slow(but_first_case=True)
def test_a_small_quadratic_term_is_found_and_named(project, fake):
    project.write(SWEEP)
    assert project.update(FAKE=fake).ret == 0
    passed = project.check(FAKE=fake, MOST=1)
    assert [result["name"] for result in passed.results] == ["n=16", "n=32", "n=64", "n=128"]
    assert (passed.ret, passed.text.count("test_it.py::test_step")) == (0, 1)
    run = project.check(FAKE=fake, MASK=1)
    assert run.ret == 1
    assert "allocated bytes grew linearly with n, and now quadratically: aten::" in run.text
    assert "at test_it.py:11" in run.results[-1]["reason"]
    growth = {row["metric"]: row for row in run.results[-1]["growth"]}["allocated_bytes"]
    assert (growth["exponent"], growth["baseline_exponent"], growth["exact"]) == (2, 1, True)
    assert "Growth with n" in (project.path / "reports/opprof.html").read_text()
    assert project.update(FAKE=fake, MASK=1).ret == project.check(FAKE=fake, MASK=1).ret == 0


def test_a_limit_needs_no_baseline_and_stops_an_update(project):
    project.write(SWEEP)
    run = project.update(MOST=1, MASK=1)
    assert (run.ret, run.results[-1]["verdict"], project.baselines()) == (1, "over_budget", {})


def test_time_that_grows_too_fast_is_confirmed_in_further_processes(project):
    project.write(SWEEP)
    result = project.check(runs=None, MOST=1, POWER=2).results[-1]
    assert (result["verdict"], result["processes"]) == ("over_budget", 4)
    assert result["reason"].startswith("step times grow quadratically with n")


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ("make_step, over=[1, 2, 2]", "3 or more different sizes"),
        ("make_step, over=64", "3 or more different sizes"),
        ("make_step, over=[1, 2, 4], growth_at_most='linear'", "such as 1 for linear"),
        ("torch.ones, over=[1, 2, 4]", "must return the step, and not a Tensor"),
    ],
)
def test_bad_input(project, arguments, cure):
    project.write(f"make_step = lambda n: int\ndef test_step(opprof): opprof.sweep({arguments})")
    assert cure in project.run().text


def test_parametrised_tests_sort_by_number(project):
    project.write(
        "@pytest.mark.parametrize('n', [1024, 128, 64])\ndef test_a(opprof, n): opprof(spend, 100)"
    )
    run = project.check()
    assert list(run.verdicts) == ["test_a[64]", "test_a[128]", "test_a[1024]"]
    assert run.text.index("test_a[64]") < run.text.index("test_a[1024]")


@given(
    st.lists(st.integers(1, 10**12), min_size=1, max_size=4),
    st.lists(st.integers(1, 8192), min_size=5, max_size=7, unique=True).map(sorted),
)
def test_a_polynomials_degree_is_exact(factors, sizes):
    fit = fit_count(sizes, [sum(f * n**power for power, f in enumerate(factors)) for n in sizes])
    assert (fit.exponent, fit.exact) == (len(factors) - 1, True)


@pytest.mark.parametrize(
    "count",
    [
        lambda n: 64 * math.ceil(n / 64),
        lambda n: max(1000, 9 * n),
        lambda n: n * (3 if n > 100 else 1),
        lambda n: round(n * math.log2(n)),
    ],
    ids=["padded", "another phase", "another kernel", "n log n"],
)
def test_a_count_that_is_about_linear_is_not_called_steeper(count):
    sizes = [32, 64, 128, 256]
    assert fit_count(sizes, list(map(count, sizes))).low <= 1


@given(st.lists(st.floats(0.87, 1.15), min_size=4, max_size=4), st.floats(0, 1e4))
def test_noise_does_not_make_linear_time_steeper(noise, constant):
    sizes = [16, 32, 64, 128]
    assert fit_time(sizes, [(constant + n) * f for n, f in zip(sizes, noise, strict=True)]).low <= 1
