"""Other plugins, and pytest's own ways to run."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from project import STEP

TWO = (
    STEP
    + """
def test_other(opprof):
    opprof(spend, 1000)
"""
)
ONE_SLOW = {"test_step": "regressed", "test_other": "unchanged"}


@pytest.fixture
def recorded(project):
    project.write(TWO)
    project.update()
    return project


@pytest.mark.parametrize(
    "args",
    [
        ("-p", "randomly"),
        ("-p", "benchmark"),
        ("-p", "timeout", "--timeout=300"),
        ("-p", "pytest_cov", "--cov=."),
    ],
    ids=lambda args: args[1],
)
@pytest.mark.slow(but_first_case=True)
def test_the_same_verdicts_beside(recorded, args):
    run = recorded.check(*args, SLOW=2, runs=2, subprocess=True)
    assert run.verdicts == ONE_SLOW
    assert [result["processes"] for result in run.results] == [1, 2]


def test_pytest_benchmark_and_opprof_in_one_test(project):
    project.write("""
        def test_both(opprof, benchmark):
            opprof(spend, 1000)
            benchmark.pedantic(torch.ones, args=(8,), rounds=3)
    """)
    run = project.update("-p", "benchmark", "--benchmark-json=b.json", subprocess=True)
    assert (run.ret, run.only["stored"]) == (0, True)
    assert (
        json.loads((project.path / "b.json").read_text())["benchmarks"][0]["stats"]["rounds"] == 3
    )


def test_a_rerun_gives_one_result_and_stores_only_what_passed(project):
    project.write("""
        attempts = []

        def test_step(opprof):
            attempts.append(1)
            opprof(spend, 1000 * len(attempts) * setting("SLOW"))
            assert len(attempts) > 1
    """)
    args = ("-p", "rerunfailures", "--reruns=2")
    result = project.update(*args).only
    assert (result["stored"], round(result["time_us"], -2)) == (True, 2000)
    run = project.check(*args, SLOW=2)
    assert (run.ret, run.only["verdict"]) == (1, "regressed")


def test_asyncio(project):
    project.write("""
        import asyncio

        async def work():
            await asyncio.sleep(0)
            spend(1000 * setting("SLOW"))

        @pytest.mark.asyncio
        async def test_loop(opprof):
            for _ in opprof.steps():
                await work()

        @pytest.mark.asyncio
        @pytest.mark.perf
        async def test_body():
            await work()
    """)
    project.pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
    assert project.update("-p", "asyncio").ret == 0
    run = project.check("-p", "asyncio", SLOW=2, runs=2)
    assert run.verdicts == {"test_loop": "regressed", "test_body": "regressed"}


def test_a_timeout_inside_the_profiler_leaves_the_next_test_measurable(project):
    project.write(
        """
        @pytest.mark.timeout(1, func_only=True)
        def test_hangs(opprof):
            for count in opprof.steps():
                time.sleep(600 if count == 4 else 0)
    """
        + STEP.replace("\n", "\n        ")
    )
    run = project.update("-p", "timeout")
    run.outcome.assert_outcomes(failed=1, passed=1)
    assert [name.rpartition("/")[2] for name in project.baselines()] == ["test_step.json"]


def test_subtests(project):
    if not hasattr(pytest, "Subtests"):
        pytest.skip("needs pytest 9")
    project.write("""
        def test_step(opprof, subtests):
            for size in (1, 2):
                with subtests.test(size=size):
                    opprof.measure(lambda: spend(1000 * size), name=f"size {size}")
                    assert size != setting("BAD", 0)
    """)
    run = project.update(BAD=2)
    assert (run.ret, len(run.results), project.baselines()) == (1, 2, {})
    project.update()
    assert project.check().verdicts == {"size 1": "unchanged", "size 2": "unchanged"}


def test_xfail_covers_a_regression_and_stores_nothing(recorded):
    recorded.write("@pytest.mark.xfail(strict=True)" + STEP)
    before = recorded.baselines()
    run = recorded.check("--opprof-stored-only", SLOW=2, runs=2)
    run.outcome.assert_outcomes(xfailed=1)
    assert run.only["verdict"] == "regressed"
    recorded.update(SLOW=2)
    assert recorded.baselines() == before


def test_exitfirst_then_last_failed(recorded):
    assert recorded.check("-x", SLOW=2).verdicts == {"test_step": "regressed"}
    assert (recorded.path / "reports/opprof.html").exists()
    run = recorded.check("--lf", SLOW=2, runs=2)
    assert (run.verdicts, run.only["processes"]) == ({"test_step": "regressed"}, 2)


@pytest.mark.slow
def test_pdb_opens_on_the_verdict_and_later_tests_are_still_measured(recorded, monkeypatch):
    monkeypatch.setenv("SLOW", "2")
    args = ("-p", "opprof", "--opprof", "--opprof-runs=2", "--pdb")
    done = recorded.pytester.run(sys.executable, "-m", "pytest", *args, stdin=b"continue\n")
    done.stdout.fnmatch_lines(["*entering PDB*", "*1 regressed, 1 unchanged*"])


@pytest.mark.parametrize(
    "mode", ["load", "loadscope", "loadfile", "loadgroup", "worksteal", "each"]
)
@pytest.mark.slow(but_first_case=True)
def test_every_way_to_distribute(recorded, mode):
    recorded.write('pytestmark = pytest.mark.xdist_group("a")' + TWO)
    run = recorded.check("-n2", f"--dist={mode}", SLOW=2)
    assert (run.ret, run.verdicts) == (1, ONE_SLOW)


def test_a_crashing_worker_loses_only_its_own_test(recorded):
    recorded.write("""
        def test_step(opprof):
            for count in opprof.steps():
                count == 4 and os._exit(1)

        def test_other(opprof):
            opprof(spend, 1000)
    """)
    before = recorded.baselines()
    run = recorded.update("-n1", "--opprof-prune")
    run.outcome.assert_outcomes(failed=1, passed=1)
    assert (run.verdicts, recorded.baselines()) == ({"test_other": "unchanged"}, before)


@pytest.mark.slow
def test_socket_workers_with_folders_of_their_own(recorded, tmp_path):
    shutil.rmtree(recorded.path / "reports")
    servers, args = (
        [],
        [str(recorded.path), "--dist=load", "--rsyncdir=.", "--rsyncignore=baselines"],
    )
    code = (
        "import sys, execnet; from execnet.script import socketserver as s;"
        "model = s.execmodel = execnet.gateway_base.get_execmodel('thread');"
        "sock = s.bind_and_listen(('127.0.0.1', 0), model);"
        "open(sys.argv[1], 'w').write(str(sock.getsockname()[1])); print(flush=True);"
        "s.startserver(sock)"
    )
    try:
        for host in ("first", "second"):
            (folder := tmp_path / host).mkdir()
            env = {**os.environ, "SLOW": "2", "OPPROF_LOCK_DIR": str(folder)}
            command = [sys.executable, "-c", code, "port"]
            servers.append(subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE))
            servers[-1].stdout.readline()
            args.append(f"--tx=socket=127.0.0.1:{(folder / 'port').read_text()}")
        run = recorded.check(*args, runs=2)
    finally:
        for server in servers:
            server.kill()
            server.communicate()
    assert (run.verdicts, run.results[1]["processes"]) == (ONE_SLOW, 2)
    assert not [*tmp_path.rglob("baselines"), *tmp_path.rglob("opprof.html")]
