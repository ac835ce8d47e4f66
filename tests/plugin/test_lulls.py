"""Timing between the spells in which a shared core is slow."""

SPELLS = """
    import fake_time, itertools
    from pytest_opprof.record.timing.probes import Probes

    def slowness():
        # Calm for 20 ms in every 100, or never after the first 20 ms.
        phase_ms = (fake_time.now_ns - BEGAN_NS) / 1e6 % setting("PERIOD_MS", 100)
        return 1 if phase_ms < 20 else setting("SPELL", 1)

    def read_us(self):
        spend(400)
        return {"dot": 30 * slowness(), "python": 40 * slowness()}

    def test_step(opprof, monkeypatch):
        global BEGAN_NS
        BEGAN_NS = fake_time.now_ns
        monkeypatch.setattr(Probes, "read_us", read_us)
        # It suffers more than the probes do, so no correction would be right.
        powers = itertools.cycle([1.4, 1.5, 1.6])
        opprof(lambda: spend(1000 * setting("SLOW") * slowness() ** next(powers)))
        assert fake_time.now_ns - BEGAN_NS < 2e9, "it waited too long"
"""


def test_slow_spells_neither_raise_an_alarm_nor_hide_a_slowdown(project):
    project.write(SPELLS)
    project.update()
    same = project.check(SPELL=1.7).only
    assert (same["verdict"], round(same["time_us"], -1)) == ("unchanged", 1000)
    assert project.check(SPELL=1.7, SLOW=1.3).only["verdict"] == "regressed"


def test_a_corrected_change_is_marked_wherever_it_stands_beside_real_times(project):
    project.write(SPELLS)
    project.update()
    for spell, marked in ((1.7, True), (1, False)):
        run = project.check("--opprof-markdown=out.md", SPELL=spell, PERIOD_MS=1e9)
        for text in (run.text, (project.path / "out.md").read_text()):
            assert ("%* (" in text, "* at equal machine speed" in text) == (marked, marked)
        page = (project.path / "reports/opprof.html").read_text(encoding="utf-8")
        assert page.count("<small>at equal machine speed</small>") == 2 * marked


def test_the_wait_ends_and_an_uncertain_correction_fails_nothing(project):
    project.write(SPELLS)
    project.update()
    run = project.check(SPELL=1.7, PERIOD_MS=1e9)
    assert (run.ret, run.only["verdict"]) == (0, "inconclusive")
