import difflib
import os

import pytest
from project import STEP, edit_environment

from pytest_opprof.baselines import machine

TWO = STEP + STEP.replace("test_step", "test_other")


def test_no_baseline_is_counted_and_fails_under_strict(project):
    """Field case: no baseline, and a renamed test."""
    project.write(STEP)
    run = project.check()
    assert (run.ret, project.baselines()) == (0, {})
    run.outcome.stdout.fnmatch_lines(["1 new", "NOTHING WAS COMPARED*"])
    assert project.update("--opprof-strict", runs=3).ret == 0
    project.write(TWO.replace("test_other", "test_renamed"))
    run = project.check("--opprof-strict")
    run.outcome.assert_outcomes(passed=1, failed=1)
    assert run.verdicts["test_renamed"] == "new"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "is damaged"),
        (lambda data: b"", "is damaged"),
        (lambda data: b"<<<<<<< ours\n" + data + b"=======\n>>>>>>> theirs\n", "merge conflict"),
        (lambda data: data.replace(b'"wall_us": [', b'"wall_us": [-1, '), "is damaged"),
        (lambda data: data.replace(b'"cpu_us": [', b'"cpu_us": [1, '), "is damaged"),
    ],
)
@pytest.mark.slow(but_first_case=True)
def test_a_damaged_file_fails_its_test_alone_until_an_update(project, damage, message):
    """Field case."""
    project.write(TWO)
    project.update()
    file = project.baseline_file()
    file.write_bytes(damage(file.read_bytes()))
    run = project.check()
    run.outcome.assert_outcomes(passed=1, failed=1)
    assert file.relative_to(project.path).as_posix() in run.text
    assert message in run.text
    assert project.update().ret == project.check().ret == 0


def test_a_file_saved_on_windows_still_opens(project):
    project.write(STEP)
    project.update()
    file = project.baseline_file()
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert project.check(SLOW=2).only["verdict"] == "regressed"


def test_a_newer_format_is_never_overwritten(project):
    project.write(STEP)
    project.update()
    project.baseline_file().write_text('{"format": 99}')
    before = project.baselines()
    for run in (project.check(), project.update("--opprof-prune")):
        assert run.ret == 1
        assert "test_step.json has format 99" in run.text
    assert project.baselines() == before


def test_an_update_touches_only_what_ran_and_passed(project):
    """Field case: -k, and skipped tests."""
    project.write(
        TWO
        + """
@pytest.mark.parametrize("end", ["skip", "fail", "teardown", "subtest"])
def test_ends(opprof, end, request, subtests):
    opprof(spend, 1000 * setting("SLOW"))
    if setting("SLOW") > 1:
        if end == "teardown":
            request.addfinalizer(lambda: 1 / 0)
        elif end == "subtest":
            with subtests.test():
                assert False
        else:
            getattr(pytest, end)("on purpose")
"""
    )
    project.update()
    before = project.baselines()
    run = project.update("-k", "not other", SLOW=2)
    assert run.verdicts["test_step"] == "regressed"
    changed = [name for name, data in project.baselines().items() if data != before[name]]
    assert [name.rpartition("/")[2] for name in changed] == ["test_step.json"]


def test_small_slowdowns_add_up_across_updates(project):
    project.write(STEP)
    project.update()
    before = project.baselines()
    assert project.update(SLOW=1.09).ret == 0
    assert project.baselines() == before


def test_an_update_refreshes_a_time_that_is_only_reported(project):
    project.write("@pytest.mark.perf(tolerance={'time_us': None})" + STEP)
    project.update()
    assert project.update(SLOW=2).only["stored"]


def test_a_measurement_that_did_not_run_keeps_its_baseline_until_pruned(project):
    project.write("""
        def test_step(opprof):
            for name in "ab"[: int(setting("COUNT"))]:
                opprof.measure(lambda: spend(1000), name=name)
    """)
    project.update(COUNT=2)
    project.update()
    assert b'"name": "b"' in project.baseline_file().read_bytes()
    project.update("--opprof-prune")
    assert b'"name": "b"' not in project.baseline_file().read_bytes()


def test_a_budget_still_fails_an_update(project):
    project.write("@pytest.mark.perf(budget_us=10)" + STEP)
    assert (project.update().ret, project.baselines()) == (1, {})


def test_conditions_have_their_own_baselines(project):
    project.write(STEP)
    project.update()
    run = project.check("-o", "opprof_threads=2", SLOW=2)
    assert "no baseline for (cpu, 2 threads), only for (cpu, 1 thread)" in run.only["reason"]
    project.update("-o", "opprof_threads=2", SLOW=2)
    assert project.check(SLOW=2).only["verdict"] == "regressed"


def test_another_torch_is_compared_and_named(project):
    project.write(STEP)
    project.update()
    edit_environment(project.baseline_file(), torch="1.0.0")
    run = project.check(SLOW=2)
    assert run.only["verdict"] == "regressed"
    assert "since the baseline: torch 1.0.0 -> " in run.text


def test_the_machine_is_its_models_not_its_name_or_clock(project, monkeypatch):
    """Field case."""
    cpuinfo = "model name : Intel(R) Xeon(R) Gold 6148 CPU @ {0}GHz\ncpu MHz : {0}\n"
    assert machine.parse_cpuinfo(cpuinfo.format(2.4)) == "Intel Xeon Gold 6148"
    assert machine.parse_cpuinfo(cpuinfo.format(3.1)) == "Intel Xeon Gold 6148"
    project.write(STEP)
    monkeypatch.setattr("pytest_opprof.record.devices.base.Device.model", "Tesla V100")
    project.update()
    monkeypatch.setattr("platform.node", lambda: "another-host")
    monkeypatch.setattr("socket.gethostname", lambda: "another-host")
    assert project.check(SLOW=2).only["verdict"] == "regressed"
    monkeypatch.setattr("pytest_opprof.record.devices.base.Device.model", "NVIDIA H100")
    result = project.check(SLOW=2).only
    assert (result["compared_with"], result["change"]) == ("work", None)


def test_work_only_baselines_hold_on_any_machine(project):
    project.write("""
        @pytest.mark.perf(budget_us=1)
        def test_step(opprof):
            opprof(lambda: (spend(1000), torch.ones(int(100_000 * setting("SIZE")))))
    """)
    run = project.update("--opprof-work-only", runs=None)
    assert list(project.baselines()) == ["work-only/test_it.py/test_step.json"]
    assert "not checked without timing: budget_us" in run.text
    edit_environment(project.baseline_file(), cpu_model="Other")
    same = project.run("--opprof-work-only", "--opprof-strict")
    assert (same.ret, same.only["verdict"], same.only["time_us"]) == (0, "unchanged", None)
    project.write("", "another_change.py")
    run = project.run("--opprof-work-only", SIZE=2)
    assert run.only["verdict"] == "regressed"
    assert (
        "intended, accept: pytest --opprof-update --opprof-work-only test_it.py::test_step"
        in run.text
    )
    assert project.check(SIZE=2).only["culprits"][0]["op"] == "aten::ones"


def test_awkward_ids_get_distinct_short_portable_files(project):
    """Field case."""
    ids = ["x" * 400, "x" * 401, "a/b", "a_b", "../x", "UX", "ux", "中文", "汉字", "\"q'", "a:b?"]
    project.pytester.makeini(
        "[pytest]\ndisable_test_id_escaping_and_forfeit_all_rights_to_community_support = true"
    )
    project.write(
        f"@pytest.mark.parametrize('case', {ids!r})\ndef test_it(opprof, case): opprof(int)"
    )
    project.update("--opprof-work-only", "--opprof-export=traces")
    names = [name.removeprefix("work-only/test_it.py/") for name in project.baselines()]
    assert len({name.lower() for name in names}) == len(ids)
    assert all(len(n) < 70 and n.isascii() and not set(n) & set("/\\:*?\"<>|'") for n in names)
    assert len(list((project.path / "traces").glob("*/*.pt.trace.json"))) == len(ids)
    assert set(project.check("--opprof-work-only").verdicts.values()) == {"unchanged"}


def test_an_update_refreshes_the_version_of_torch(project):
    project.write(STEP)
    for flags in ([], ["--opprof-work-only"]):
        project.update(*flags)
    for file in project.path.rglob("test_step.json"):
        edit_environment(file, torch="1.0.0")
    run = project.run("--opprof-work-only")
    assert (run.only["verdict"], "torch 1.0.0 -> " in run.text) == ("unchanged", True)
    assert project.update().only["stored"]
    assert not any(b'"1.0.0"' in data for data in project.baselines().values())


SIZED = """
    def test_step(opprof):
        opprof(lambda: (spend(1000), torch.ones(int(setting("SIZE")))))
"""


@pytest.mark.parametrize("has_work_only_file", [False, True])
def test_one_update_serves_timed_and_work_only_checks(project, has_work_only_file):
    project.write(SIZED)
    if has_work_only_file:
        project.update("--opprof-work-only")
    project.update(SIZE=1e5)
    assert len(project.baselines()) == 1 + has_work_only_file
    for flag in ("--opprof", "--opprof-work-only"):
        assert project.run(flag, "--opprof-strict", SIZE=1e5).ret == 0
        assert project.run(flag, SIZE=1e6).only["verdict"] == "regressed"


def test_work_is_compared_on_another_machine_without_its_times(project):
    project.write(SIZED)
    project.update()
    project.move_baselines_to_another_cpu()
    same = project.check("--opprof-strict")
    assert (same.ret, same.only["verdict"], same.only["compared_with"]) == (0, "unchanged", "work")
    assert "time compared with nothing" in same.text
    project.write("", "another_change.py")
    result = project.check(SIZE=1e6).only
    assert (result["verdict"], result["culprits"][0]["delta_us"]) == ("regressed", None)
    assert project.check("--opprof-machine=mine", SIZE=1e6).only["verdict"] == "new"


def test_of_other_machines_baselines_the_last_committed_serves(project, monkeypatch):
    project.write(SIZED)
    for day, (name, size) in enumerate([("a", 1), ("b", 1e6), ("c", 1)], start=10):
        project.update(f"--opprof-machine={name}", SIZE=size)
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"2026-01-{day + 10 * (name == 'b')} 12:00")
        project.commit()
    assert project.check(SIZE=1e6).only["verdict"] == "unchanged"
    project.update()
    assert project.check(SIZE=1e6).only["verdict"] == "regressed"


def test_no_advice_accepts_a_regression_unawares(project):
    project.write(STEP)
    assert "--opprof-update on code whose speed you accept" in project.check().text


LAYERS = """
    def test_step(opprof):
        x = torch.ones(8, 8)
        def step():
            spend(1000)
{}
        opprof(step)
"""


@pytest.mark.parametrize("flags", [[], ["--opprof-work-only"]])
@pytest.mark.slow(but_first_case=True)
def test_a_small_change_gives_a_small_diff(project, flags):
    lines = [f"            x.add({n}).sin()" for n in range(60)]
    texts = []
    for body in (lines, ["            x.cos()", *lines]):
        project.write(LAYERS.format("\n".join(body)))
        project.update(*flags)
        texts.append(project.baseline_file().read_text().splitlines())
    changed = [line for line in difflib.unified_diff(*texts, n=0) if line[0] in "+-"]
    assert [line for line in changed if "aten::" in line] == [
        f"+{line}" for line in texts[1] if "aten::cos" in line
    ]
    assert sum(map(len, changed)) < 5000
    assert '"summary"' in texts[1][6]
    assert ('_us"' in "".join(texts[1])) == (not flags)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, OSError(28, "No space left")])
def test_an_interrupted_write_leaves_the_old_file(project, monkeypatch, interruption):
    project.write(STEP)
    project.update()
    before = project.baselines()

    def interrupt(fd):
        raise interruption

    monkeypatch.setattr(os, "fsync", interrupt)
    flags = ("-p", "opprof", "--opprof-update", "--opprof-runs=1")
    monkeypatch.setenv("SLOW", "2")
    outcome = project.pytester.runpytest(*flags, no_reraise_ctrlc=True)
    assert outcome.ret in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.TESTS_FAILED)
    assert project.baselines() == before
    if isinstance(interruption, OSError):
        outcome.stdout.fnmatch_lines(["ERROR: could not write *test_step.json: No space left"])


def test_a_kill_while_writing_leaves_the_old_file(project):
    project.write(STEP + "if setting('SLOW') > 1: os.fsync = lambda fd: os._exit(9)")
    project.update()
    before = project.baseline_file().read_bytes()
    assert project.update(SLOW=2, subprocess=True).ret == 9
    assert project.baseline_file().read_bytes() == before
