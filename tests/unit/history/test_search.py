"""The search, on made-up histories and a seeded, noisy stand-in for pytest."""

import math
import random

import pytest

from pytest_opprof.history.bisect.output import to_text
from pytest_opprof.history.bisect.readings import Answer, Key, Reading
from pytest_opprof.history.bisect.search import bisect
from pytest_opprof.history.commits import CommitGraph
from pytest_opprof.history.repository import BadInput

STEP = Key("tests/test_it.py::test_step", None)
OTHER = Key("tests/test_it.py::test_other", None)
LINE = {f"c{n}": [f"c{n - 1}"] for n in range(1, 64)}


def with_branch(parents, name, start, merge, length=5):
    """A branch that leaves at `start` and comes back at `merge`."""
    branch = {f"{name}{n}": [f"{name}{n - 1}" if n else start] for n in range(length)}
    merged = {}
    for commit, own in parents.items():
        if commit == merge:
            merged |= branch
        merged[commit] = own + [f"{name}{length - 1}"] * (commit == merge)
    return merged


class World:
    """`slower` and `flops` give a factor for each commit, or for a tuple of commits that meet."""

    def __init__(self, parents=LINE, slower={}, flops={}, broken=(), noise=0.0, seed=0, other={}):  # noqa: B006
        self.graph = CommitGraph(parents)
        self.slower = {STEP: slower, OTHER: other}
        self.flops, self.broken, self.noise = flops, broken, noise
        self.chance = random.Random(seed)
        self.test_added_at = None
        self.questions = []

    def has(self, commit):
        return self.graph.brought_in("c0", commit)

    def factor(self, factors, commit):
        has = self.has(commit)
        needs = {at: {at} if isinstance(at, str) else set(at) for at in factors}
        return math.prod(factor for at, factor in factors.items() if needs[at] <= has)

    def ask(self, question):
        self.questions.append(question)
        if question.new in self.broken:
            return Answer(trouble="ImportError: no")
        keys = [key for key in self.slower if key.test in question.tests or not question.tests]
        return Answer(readings=[self.read(key, question) for key in keys], rootdir=".")

    def read(self, key, question):
        old, new = question.old, question.new
        flops = self.flops if key == STEP else {}
        counts = {"flops": 1000 * self.factor(flops, new)}
        reading = Reading(key=key, verdict="new", counts=counts, lines=["as it was"])
        lacks = self.test_added_at and not question.todays and key == STEP
        if not old or old in self.broken or (lacks and self.test_added_at not in self.has(old)):
            return reading
        ratio = self.factor(self.slower[key], new) / self.factor(self.slower[key], old)
        noise = self.noise / (2 if question.effort == "verdict" else 1)
        if question.effort == "pair" and self.chance.random() < 0.03:
            noise *= 4  # a process whose memory is laid out badly
        reading.log_ratios = {"time_us": math.log(ratio) + self.chance.gauss(0, noise)}
        reading.old_counts, reading.tolerance = {"flops": 1000 * self.factor(flops, old)}, 0.05
        reading.grown = ["flops"] * (reading.change("flops") > 0.02)
        reading.grown += ["time_us"] * (reading.change("time_us") > 0.05)
        reading.verdict = "regressed" if reading.grown else "unchanged"
        return reading

    def run(self):
        self.findings = bisect(self.graph, "c0", "c63", self.ask)
        self.text = to_text(self.findings, lambda commit: f"Subject of {commit}")
        return sorted(one.commit for one in self.findings.culprits)

    @property
    def efforts(self):
        return [question.effort for question in self.questions]


def test_equal_ends_take_one_run():
    world = World()
    assert world.run() == []
    assert world.efforts == ["verdict"]
    assert world.text == "no regression from c0 to c63, in 2 measurements\n"


@pytest.mark.parametrize("culprit", ["c1", "c31", "c32", "c63"])
def test_a_clear_slowdown_takes_one_pair_a_step_and_only_its_test(culprit):
    world = World(slower={culprit: 1.15})
    assert world.run() == [culprit]
    assert world.efforts.count("pair") <= 6
    assert {question.tests for question in world.questions[1:]} == {(STEP.test,)}
    last = world.questions[-1]
    assert (last.effort, last.old, last.new) == ("verdict", LINE[culprit][0], culprit)


def test_under_noise_it_finds_the_commit_in_few_runs_and_never_another():
    parents = with_branch(with_branch(LINE, "a", "c5", "c20"), "b", "c30", "c50")
    found, runs = 0, 0
    for seed in range(100):
        culprit = random.Random(seed).choice(sorted(set(parents) - {"c10", "c11", "c40", "c41"}))
        world = World(parents, {culprit: 1.15}, broken={"c10", "c40"}, noise=0.025, seed=seed)
        assert world.run() in ([], [culprit])
        found += len(world.findings.culprits)
        runs += len(world.questions)
    assert found >= 97
    assert runs < 100 * 12


def test_both_of_two_slowdowns_are_found_under_noise():
    worlds = [World(slower={"c9": 1.15, "c44": 1.15}, noise=0.025, seed=s) for s in range(30)]
    assert sum(world.run() == ["c44", "c9"] for world in worlds) >= 29


def test_work_is_followed_by_counting_alone():
    world = World(flops={"c17": 1.5, "c50": 1.1}, slower={"c17": 1.4})
    assert world.run() == ["c17", "c50"]
    assert "pair" not in world.efforts
    assert [one.metric for one in world.findings.culprits] == ["flops", "flops"]


def test_more_work_does_not_hide_a_slowdown_elsewhere():
    world = World(flops={"c17": 1.03}, slower={"c50": 1.3})
    assert world.run() == ["c17", "c50"]


def test_tests_with_one_culprit_share_one_search_and_others_get_their_own():
    shared = World(slower={"c20": 1.3}, other={"c20": 1.2})
    assert shared.run() == ["c20", "c20"]
    assert len(shared.questions) == 8
    assert shared.text.count("culprit: c20 Subject of c20") == 1
    assert World(slower={"c20": 1.3}, other={"c40": 1.2}).run() == ["c20", "c40"]


@pytest.mark.parametrize("what", ["slower", "flops"])
def test_a_gradual_regression_blames_nobody(what):
    world = World(**{what: dict.fromkeys(LINE, 1.004)})
    assert world.run() == []
    (part,) = world.findings.unresolved
    assert (part.kind, part.change) == ("gradual", pytest.approx(1.004**63 - 1))
    assert world.text.startswith("gradual: tests/test_it.py::test_step")
    assert len(world.questions) < 30


def test_what_a_culprit_leaves_unexplained_is_gradual():
    world = World(slower=dict.fromkeys(LINE, 1.003) | {"c30": 1.3})
    assert world.run() == ["c30"]
    assert "a further time +20%" in world.text


def test_a_culprit_among_commits_that_do_not_run_is_a_range():
    world = World(slower={"c31": 1.15}, broken={"c31", "c32"})
    assert world.run() == []
    (part,) = world.findings.unresolved
    assert (part.kind, part.candidates) == ("skipped", ("c31", "c32", "c33"))
    assert "skipped c31, which does not run: ImportError: no" in world.text


def test_a_long_run_of_broken_commits_is_not_tried_one_by_one():
    world = World(slower={"c60": 1.15}, broken={f"c{n}" for n in range(10, 50)})
    assert world.run() == ["c60"]
    assert len(world.findings.skipped) < 8


@pytest.mark.parametrize("broken", [(), ("a4",), ("c5",)])
def test_a_merge_is_entered(broken):
    world = World(with_branch(LINE, "a", "c5", "c20"), {"a2": 1.15}, broken=broken)
    assert world.run() == ["a2"]
    assert "merged by c20" in world.text


def test_a_merge_is_blamed_when_neither_side_is_slow_alone():
    assert World(with_branch(LINE, "a", "c5", "c20"), {("a2", "c12"): 1.15}).run() == ["c20"]


def test_a_branch_that_caught_up_with_the_trunk_is_not_blamed_for_it():
    parents = with_branch(LINE, "a", "c5", "c20")
    parents["a1"].append("c12")
    assert World(parents, {"c10": 1.3, "a3": 1.15}).run() == ["a3", "c10"]


def test_the_good_commit_may_lie_behind_a_second_parent():
    parents = {"c1": ["c0"], "c2": ["c1"], "x": ["older"], "m": ["x", "c2"], "c63": ["m"]}
    assert World(parents, {"c2": 1.2}).run() == ["c2"]


def test_todays_test_serves_before_it_existed():
    world = World(slower={"c7": 1.15})
    world.test_added_at = "c40"
    assert world.run() == ["c7"]
    assert {question.todays for question in world.questions[1:]} == {("tests/test_it.py",)}


@pytest.mark.parametrize("end", ["c0", "c63"])
def test_an_end_that_does_not_run_is_no_pass(end):
    with pytest.raises(BadInput, match="the two ends cannot be compared"):
        World(broken={end}).run()


def test_an_answer_that_stays_unclear_is_said():
    unclear = Reading(key=STEP, verdict="inconclusive", log_ratios={"time_us": 0.05}, lines=["so"])
    with pytest.raises(BadInput, match="no measurement could be judged"):
        bisect(CommitGraph(LINE), "c0", "c63", lambda _: Answer(readings=[unclear]))
    clear = Reading(key=OTHER, verdict="unchanged", log_ratios={"time_us": 0})
    findings = bisect(CommitGraph(LINE), "c0", "c63", lambda _: Answer(readings=[unclear, clear]))
    assert findings.notes == [f"{STEP}: so"]
    assert "in 1 measurement; 1 COULD NOT BE JUDGED" in to_text(findings, str)


def test_a_culprit_that_was_undone_is_not_the_last_word():
    world = World(slower={"c10": 1.5, "c40": 1 / 1.5, "c50": 1.15})
    assert world.run() == ["c10"]
    assert "other commits won some of the time back" in world.text


def test_no_question_is_asked_twice_so_that_answers_can_be_replayed():
    world = World(slower={"c9": 1.08, "c44": 1.15}, noise=0.025)
    answers = {}
    first = bisect(world.graph, "c0", "c63", lambda q: answers.setdefault(q, world.ask(q)))
    assert len(answers) == len(world.questions)
    assert any(question.repeat for question in answers)
    assert bisect(world.graph, "c0", "c63", answers.__getitem__) == first
