"""A damaged file gives the clean file's figures, or a message that names the cause."""

import contextlib
import copy
import gzip
import json
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from trace_samples import (
    KERNEL_TABLE,
    as_torch_writes,
    ascend,
    kineto,
    launched,
    process,
    save,
    swimlane,
    thread,
    x,
)

from pytest_opprof import cli
from pytest_opprof.judge.trace_files import judge_traces
from pytest_opprof.report import timeline
from pytest_opprof.report.html import write_report
from pytest_opprof.traces.readers import BadTrace, chrome_rows, collect, read_trace

GENERIC = [
    {"ph": ph, "name": "a", "ts": ts, "pid": 0} for ph, ts in zip("BEBE", range(4), strict=True)
]
FILES = {
    "kineto": json.dumps(kineto(), indent=1),
    "ascend": json.dumps(ascend(), indent=1),
    "pypto": json.dumps(
        swimlane([(1, 0, 9, "加"), (2, 10, 9, "b")], 2, [(0, 1)]), ensure_ascii=False
    ),
    "generic": json.dumps({"traceEvents": GENERIC}),
    "table": KERNEL_TABLE,
}
each_file = pytest.mark.parametrize("text", FILES.values(), ids=FILES)
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@each_file
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_line_ends_and_gzip_change_nothing(summary, text, encoding):
    data = text.replace("\n", "\r\n").encode(encoding)
    assert summary(data) == summary(gzip.compress(data)) == summary(text)


@each_file
@reusing_fixtures
@given(chunk_bytes=st.integers(70, 900))
def test_where_a_chunk_ends_changes_nothing(summary, text, chunk_bytes):
    clean = summary(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chrome_rows, "CHUNK_BYTES", chunk_bytes)
        assert summary(text) == clean


@each_file
@reusing_fixtures
@given(data=st.data())
def test_a_truncated_file_is_never_read_short(summary, text, data):
    if text is KERNEL_TABLE:  # nothing shows that a table ends early at a line's end
        text = gzip.compress(text.encode())
    short = text[: data.draw(st.integers(0, len(text) - 1))]
    with contextlib.suppress(BadTrace):
        found = summary(short)
        assert found == summary(text) or "truncated" in " ".join(found["notes"])


@each_file
@reusing_fixtures
@given(data=st.data())
def test_any_damage_gives_figures_or_a_message(summary, text, data):
    damaged = bytearray(text.encode())
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(damaged) - 1))
        damaged[at : at + 1] = data.draw(
            st.sampled_from([b"{", b"]", b",", b"", b'"', b"}", b"-", b"9e99", b"\xff", b"null"])
        )
    with contextlib.suppress(BadTrace):
        assert summary(bytes(damaged))["kernel_count"] >= 0


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("name", ["kineto", "ascend", "pypto", "generic"])
@reusing_fixtures
@given(data=st.data())
def test_a_field_of_any_type_gives_figures_or_a_message(summary, name, data):
    content = json.loads(FILES[name])
    row = data.draw(st.sampled_from(content if name == "ascend" else content["traceEvents"]))
    fields = data.draw(st.sampled_from([row, row.get("args") or row]))
    fields[data.draw(st.sampled_from(sorted(fields)))] = data.draw(values)
    with contextlib.suppress(BadTrace):
        assert summary(content)["kernel_count"] >= 0


@reusing_fixtures
@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 9), st.integers(0, 2)), min_size=1),
    st.randoms(),
)
def test_busy_time_is_the_union_in_any_order_and_spelling(summary, kernels, random):
    rows = [
        x(
            "k",
            "kernel",
            random.choice([int, float, str])(ts),
            dur,
            pid=0,
            tid=random.choice([int, str])(tid),
        )
        for ts, dur, tid in kernels
    ]
    random.shuffle(rows)
    found = summary(rows)
    assert found["kernel_time_us"] == sum(dur for _, dur, _ in kernels)
    assert found["busy_us"] == len({us for ts, dur, _ in kernels for us in range(ts, ts + dur)})
    assert len(found["lanes"]) == len({tid for *_, tid in kernels})


def test_what_torch_pastes_in_unescaped_is_repaired(summary):
    events = kineto()["traceEvents"]
    clean = summary(events)
    events += [
        x('say "hi"}, {"', "user_annotation", 1, 1),
        x("op", "cpu_op", 95, 1, eps=float("inf")),
    ]
    assert summary(as_torch_writes(events)) == clean


@pytest.mark.parametrize("ending", ["", ",", ",\n"])
def test_a_generic_list_may_lack_its_bracket_but_a_profilers_may_not(summary, ending):
    assert summary(json.dumps(GENERIC)[:-1] + ending, ["*"])["kernel_count"] == 2
    with pytest.raises(BadTrace, match="truncated"):
        summary(json.dumps(ascend())[:-1] + ending)


def test_a_table_that_a_spreadsheet_saved(summary):
    german = KERNEL_TABLE.replace("64,32;\n32,16", "").replace(",", ";").replace(".", ",")
    assert summary("sep=;\n" + german) == summary(KERNEL_TABLE)
    for start in ("1.73641E+15", "1736408883000200"):
        with pytest.raises(BadTrace, match="as a spreadsheet saves them"):
            summary("Name,Start Time(us),Duration(us)\n" + f"Add,{start},2\n" * 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("[]", "no timed event"),
        ('{"results": []}', 'no "traceEvents"'),
        ("Step,Computing\n1,2\n", "neither Chrome trace JSON nor a kernel table"),
        (b"PK\x03\x04", "zip archive"),
        (gzip.compress(b"[{}]")[:-9], "cut short"),
        ("[" * 100_000, "not a valid JSON object"),
        ('[{"args": ' + "[" * 100_000, "nested too deeply"),
        (json.dumps([x("k", "kernel", "soon", 1)]), "event 1 is invalid"),
        (json.dumps([x("k", "kernel", 1, -5)]), "bad time"),
        (json.dumps([x("k", "kernel", None, 5)]), "bad time"),
        (json.dumps(kineto()) * 2, "several traces"),
        (KERNEL_TABLE[:-20], "is it truncated"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_the_message_names_the_file_and_the_cause(summary, content, cause):
    with pytest.raises(BadTrace, match=f"trace: .*{cause}"):
        summary(content)


def test_past_the_limits_reading_stops_early(summary, monkeypatch):
    monkeypatch.setattr(chrome_rows, "MAX_ROW_BYTES", 1 << 20)
    with pytest.raises(BadTrace, match="at most 1 MiB"):
        summary(gzip.compress(b'[{"name": "' + b"a" * (3 << 20)))
    monkeypatch.setattr(chrome_rows, "MAX_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(BadTrace, match="over the limit"):
        summary(gzip.compress(b"[" + b" " * (3 << 20)))


def test_a_huge_trace_takes_bounded_memory_and_says_what_is_left_out(tmp_path, monkeypatch):
    """Field case, scaled down with the limits. benchmarks/large_traces.py runs it at full size."""
    monkeypatch.setattr(collect, "MAX_DETAIL_EVENTS", 500)
    monkeypatch.setattr(timeline, "MAX_EVENTS", 100)
    monkeypatch.setattr(chrome_rows, "CHUNK_BYTES", 1 << 15)
    sizes = []
    for operators in (2_000, 20_000):
        events = [x("aten::add", "cpu_op", n, 0.5, note="x" * 200) for n in range(operators)]
        path = save(
            tmp_path / "trace", [*events, *launched("last", operators, operators + 9, 7, 1)]
        )
        tracemalloc.start()
        trace = read_trace(path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        result = judge_traces("huge", trace)
        write_report(tmp_path / "report.html", [result], lambda _, t=trace: [("trace", t)], {})
        page = (tmp_path / "report.html").read_text()
        assert result.time_us == 7
        assert f"{operators - 500:,} operators" in page
        assert "Only the longest 100" in page
        sizes.append((peak_bytes, len(page)))
    assert all(large < 1.5 * small for small, large in zip(*sizes, strict=True))


def test_a_name_with_quotes_and_a_line_break_is_repaired(summary):
    events = kineto()["traceEvents"]
    odd = x('make("a")\n(1): <module>', "python_function", 1, 1)
    assert summary(as_torch_writes([odd, *events])) == summary(events)


@pytest.mark.parametrize("above", ["Run 3, kernels\n\n", ",,,,\n,,,,\n", '"a "title\nsep=,\n'])
def test_rows_above_a_tables_header_change_nothing(summary, above):
    assert summary(above + KERNEL_TABLE) == summary(KERNEL_TABLE)


def test_step_numbers_that_became_floats(summary):
    floats = KERNEL_TABLE.replace("\n5,", "\n5.0,").replace("\n6,", "\n6.0,")
    assert summary(floats) == summary(KERNEL_TABLE)
    with pytest.raises(BadTrace, match="line 5 of the table: the step 'six'"):
        summary(KERNEL_TABLE.replace("\n6,", "\nsix,"))


def test_launches_that_a_graph_captures_are_not_lost(summary):
    names = ["cudaStreamBeginCapture", "cudaLaunchKernel", "cudaStreamEndCapture"]
    rows = [x(name, "cuda_runtime", 10 * n, 2, correlation=n + 1) for n, name in enumerate(names)]
    rows += launched("add", 40, 50, 5, 4)
    assert summary(rows)["notes"] == []
    assert "1 launches have no kernel" in summary(rows[1:])["notes"][0]


def test_simplers_layout_by_blocks(summary):
    rows = [process(0, "block0"), thread(0, 0, "AIC (core0)"), thread(0, 1, "AIV (core1)")]
    rows += [x(f"{name}#{n}", None, 20 * n, 10, 0, n // 2) for n, name in enumerate("AABB")]
    found = summary(rows)
    assert (found["device"], found["kernel_time_us"]) == ("npu", 40)
    assert [(one["name"], one["calls"]) for one in found["kernels"]] == [("A", 2), ("B", 2)]


def _timed_rows(content):
    rows = content["traceEvents"] if isinstance(content, dict) else content
    return [row for row in rows if "dur" in row]


WHOLE = {
    "kineto": (kineto(), []),
    "ascend": (ascend(), []),
    "pypto": (swimlane([(1, 0, 90, "a"), (2, 100, 9, "b")]), []),
    "generic": ([x("a", None, 0, 90), x("b", None, 100, 9)], ["--lanes=*"]),
    "host": ([x("aten::mm", "cpu_op", 0, 90), x("aten::add", "cpu_op", 100, 9)], []),
}


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), None, -1, "soon"])
@pytest.mark.parametrize("name", WHOLE)
def test_a_bad_duration_is_never_a_gain(tmp_path, capsys, name, bad):
    content, flags = WHOLE[name]
    old = save(tmp_path / "old", content)
    for number in range(len(_timed_rows(content))):
        damaged = copy.deepcopy(content)
        _timed_rows(damaged)[number]["dur"] = bad
        status = cli.main(["diff", str(old), str(save(tmp_path / "new", damaged)), *flags])
        # A row that no figure rests on may be left out.
        assert status == 2 or ": +0.0% (" in capsys.readouterr().out
        capsys.readouterr()


@pytest.mark.parametrize(
    "text", [json.dumps(GENERIC[:2])[:-1], json.dumps(GENERIC[:2] + GENERIC[3:])]
)
def test_a_generic_trace_that_lacks_events_is_no_gain(tmp_path, text):
    old, new = save(tmp_path / "old", GENERIC), save(tmp_path / "new", text)
    assert cli.main(["diff", str(old), str(new), "--lanes=*"]) == 2


@pytest.mark.parametrize("field", ["pid", "tid"])
def test_a_task_that_lost_its_core_is_refused(summary, field):
    content = swimlane([(1, 0, 90, "a"), (2, 100, 9, "b")])
    content["traceEvents"][-1][field] = "n/a"
    with pytest.raises(BadTrace, match="on no named core"):
        summary(content)
