"""Baselines that a release stored must open, whole, for ever. Never edit the files themselves."""

import json
from pathlib import Path

import msgspec
import pytest

from pytest_opprof.judge.evidence import Evidence, Rules
from pytest_opprof.judge.verdict import decide
from pytest_opprof.store.format import FORMAT, decode, encode

FOLDER = Path(__file__).parents[2] / "released"


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_it_opens_whole_and_can_be_judged_against(version):
    data = (FOLDER / f"format-{version}.json").read_bytes()
    baseline = decode(data)
    assert json.loads(encode(baseline.test, baseline.measurements)) == json.loads(data)
    for record in baseline.measurements:
        counts = {**record.work.counts, "syncs": record.work.counts["syncs"]._replace(low=99)}
        worse = msgspec.structs.replace(
            record, work=msgspec.structs.replace(record.work, counts=counts)
        )
        same, worse = (
            decide(Evidence(test="t", record=one, baseline=record), Rules()).result
            for one in (record, worse)
        )
        assert (same.change, same.fails, worse.verdict) == (0, False, "regressed")
