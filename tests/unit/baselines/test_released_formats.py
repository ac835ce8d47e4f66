"""Baselines that a release stored must open, whole, for ever. Never edit the files themselves."""

import json
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import astuple, replace

from pytest_opprof.baselines.folder import Stored
from pytest_opprof.baselines.format import FORMAT, CorruptBaseline, decode, encode, for_baseline
from pytest_opprof.baselines.machine import machine_key
from pytest_opprof.baselines.matching import find_baselines
from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.verdict import decide
from pytest_opprof.model.timing import median_us
from pytest_opprof.model.work import TABLES

FOLDER = Path(__file__).parents[2] / "released"
FIRST, SECOND = ((FOLDER / f"format-{version}.json").read_bytes() for version in (1, 2))


def test_format_1_opens_whole():
    read = json.loads(msgspec.json.encode(decode(FIRST).measurements))
    for one in read:
        assert (one.pop("other_ranks"), one["conditions"].pop("ranks")) == ([], 1)
        assert (one.pop("code"), one.pop("sources")) == (None, {})
        assert (one.pop("accepted_change"), one["conditions"].pop("no_data")) == (None, False)
    assert read == json.loads(FIRST)["measurements"]


@pytest.mark.parametrize("name", ["format-2", "format-2-compiled", "format-2-ranks"])
def test_format_2_opens_whole(name):
    baseline = decode(stored := (FOLDER / f"{name}.json").read_bytes())
    written = json.loads(encode(baseline.test, baseline.measurements))
    (written["code"],) = {one.pop("code") for one in written["measurements"]}
    assert {len(one.pop("sources")) for one in written["measurements"]} == {0}
    assert written | {"format": 2} == json.loads(stored)


def test_format_3_opens_whole():
    baseline = decode(stored := (FOLDER / "format-3.json").read_bytes())
    assert json.loads(encode(baseline.test, baseline.measurements)) == json.loads(stored)


def test_rewriting_format_1_loses_nothing():
    def contents(record):
        tables = {name: sorted(map(astuple, getattr(record.work, name))) for name in TABLES}
        return replace(record, work=replace(record.work, **tables))

    old = decode(FIRST).measurements
    assert list(map(contents, decode(encode("t", old)).measurements)) == list(map(contents, old))


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_it_can_be_judged_against(version):
    for record in decode((FOLDER / f"format-{version}.json").read_bytes()).measurements:
        counts = {**record.work.counts, "syncs": record.work.counts["syncs"]._replace(low=99)}
        same, worse = (
            decide(Evidence(test="t", record=one, baseline=record), Rules(update=update)).result
            for one, update in (
                (record, True),
                (replace(record, work=replace(record.work, counts=counts)), False),
            )
        )
        assert (same.change, same.verdict == "regressed", worse.verdict) == (0, False, "regressed")


def test_a_cpu_measurement_in_its_tests_accelerator_folder_keeps_its_times():
    cpu, device = decode(FIRST).measurements
    stored = {machine_key(device.environment): Stored([cpu, device])}
    (match,) = find_baselines(cpu, stored, machine_key(cpu.environment), named=False)
    assert (match.record, match.same_machine) == (cpu, True)


def test_few_rounds_are_stored_and_their_median_is_the_same():
    record = decode(FIRST).measurements[0]
    stored = for_baseline(record)
    assert [len(sample.wall_us) for sample in stored.samples] == [9, 11]
    expected_us = pytest.approx(median_us(record.samples, "time_us"), rel=1e-4)
    assert median_us(stored.samples, "time_us") == expected_us


def test_a_row_that_was_deleted_by_hand_is_noticed():
    document = json.loads(SECOND)
    del document["measurements"][0]["work"]["ops"][0]
    with pytest.raises(CorruptBaseline, match="do not fit the rows of ops"):
        decode(json.dumps(document).encode())
