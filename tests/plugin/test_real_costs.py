"""The time is what a plain loop would take. benchmarks/plain_loop checks that on a real clock."""

import gc
import os
import platform
import sys

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux about the thread")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="is about glibc's allocator")
def test_a_large_block_costs_its_page_faults(project):
    project.write("""
        import resource
        def faults(): return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        def test_step(opprof):
            for _ in opprof.steps(max_steps=24):
                before = faults()
                torch.ones(20_000_000)
                spend(9000 if faults() > before + 10 else 1000)
    """)
    assert project.check(subprocess=True).only["time_us"] == pytest.approx(9000, rel=0.01)


@pytest.mark.parametrize("period", [1, 7, 60])
def test_full_garbage_collections_are_part_of_the_time(project, period):
    project.write(f"""
        import gc, itertools
        @gc.callbacks.append
        def take_time(phase, details):
            if (phase, details["generation"]) == ("stop", 2):
                spend(9000)
        def test_step(opprof):
            gc.freeze()  # so that this test does not wait for real ones
            for number in opprof.steps(explain=False):
                spend(1000)
                if gc.isenabled():
                    gc.collect(0 if number % {period} else 2)
    """)
    time_us = project.check(subprocess=True).only["time_us"]
    assert time_us == pytest.approx(1000 + 9000 / period, rel=0.02)


@linux_only
def test_large_tensors_in_cycles_do_not_pile_up_while_timing(project):
    project.write("""
        import weakref
        alive = weakref.WeakSet()
        class Cycle:
            def __init__(self): self.me, self.data = self, torch.ones(12_000_000)
        def test_step(opprof):
            for _ in opprof.steps(max_steps=30):
                alive.add(Cycle()), spend(1000)
                assert len(alive) < 10
    """)
    assert project.check().ret == 0


@linux_only
def test_a_step_in_a_pair_has_every_core(project):
    project.write(f"""
        def test_step(opprof):
            cores = {os.sched_getaffinity(0)}
            opprof(lambda: spend(1000 if os.sched_getaffinity(0) == cores else 9000))
    """)
    project.commit()
    assert project.run("--opprof-against=HEAD").only["time_us"] == pytest.approx(1000, rel=0.01)


LOADER = """
    import multiprocessing, resource
    class Loader:
        "Its worker fills the queue whenever this thread has waited for anything."
        ready = waits = 0
        def __next__(self):
            waits = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            self.ready, self.waits = 4 if waits > self.waits else self.ready, waits
            spend(100 if self.ready else {time_us})
            self.ready = max(0, self.ready - 1)
    def test_step(opprof):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        worker.start()
        try:
            opprof(next, Loader())
        finally:
            worker.kill()
"""


@linux_only
def test_workers_gain_nothing_from_the_other_sides_turn(project):
    project.write(LOADER.format(time_us=5000))
    project.commit()
    project.write(LOADER.format(time_us=10_000))
    result = project.run("--opprof-against=HEAD").only
    assert (result["verdict"], result["time_us"]) == ("regressed", pytest.approx(10_000, rel=0.01))


def test_waiting_for_a_core_that_the_steps_own_thread_holds_is_part_of_the_time(project):
    project.write("""
        import fake_time
        from pytest_opprof.record.clock import Clock
        def test_step(opprof, monkeypatch):
            # The measuring thread never computes: it always waits for a core.
            monkeypatch.setattr(Clock, "thread_ns", staticmethod(lambda: 0))
            monkeypatch.setattr(Clock, "delay_ns", lambda self: fake_time.now_ns // 2)
            monkeypatch.setattr(Clock, "other_threads_ns", staticmethod(lambda: fake_time.now_ns))
            opprof(spend, 1000)
    """)
    assert project.check().only["time_us"] == pytest.approx(1000, rel=0.01)


@pytest.mark.parametrize(
    ("result", "refused"),
    [
        ("map(abs, [1])", True),
        ("itertools.chain([1])", True),
        ("Lazy()", True),
        ("{'batches': (one for one in [1])}", True),
        ("iter([1])", False),
        ("sys.stdout.buffer", False),
    ],
)
def test_a_result_whose_work_is_still_to_come_is_refused(project, result, refused):
    project.write(f"""
        import itertools
        class Lazy:
            __iter__ = __next__ = lambda self: self
        def test_step(opprof): opprof(lambda: {result})
    """)
    run = project.check("--opprof-work-only")
    assert (run.ret, "its work would not be measured" in run.text) == (refused, refused)


@pytest.mark.slow
def test_the_collector_is_left_as_it_was(project):
    gc.unfreeze()  # as in a user's process
    before = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), gc.callbacks[:]
    project.write("def test_step(opprof): opprof(spend, 1000)")
    project.check()
    assert (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), gc.callbacks) == before


def test_a_steps_forks_inherit_no_tracing(project):
    project.write("""
    import tracemalloc
    def step():
        if not (pid := os.fork()):
            os._exit(tracemalloc.is_tracing() or sys.getprofile() is not None)
        assert os.waitpid(pid, 0)[1] == 0
    def test_step(opprof):
        opprof(step)
    """)
    assert project.check("--opprof-work-only").ret == 0
