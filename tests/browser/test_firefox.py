"""The report in Firefox, driven by WebDriver BiDi: Playwright needs a Firefox of its own."""

import itertools
import json
import re
import shutil
import subprocess

import pytest
from report_samples import device_trace, mixed_results
from viewer import missing

from pytest_opprof.report.html import write_report

CONTROL, ESCAPE = "\ue009", "\ue00c"


class Firefox:
    def __init__(self, socket):
        self._socket, self._numbers = socket, itertools.count()
        self.errors = []
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])
        self.tab = self.send("browsingContext.getTree")["contexts"][0]["context"]

    def send(self, method, **params):
        number = next(self._numbers)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(timeout=60))).get("id") != number:
            if message["params"].get("level") == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def read(self, expression):
        """After two frames, by which time earlier input has been handled and drawn."""
        script = f"""(async () => {{
            const viewer = document.querySelector(".open .viewer");
            await viewer?.opened;
            for (const _ of "12") await new Promise(requestAnimationFrame);
            const timeline = viewer?.timeline;
            return JSON.stringify({expression});
        }})()"""
        found = self.send(
            "script.evaluate", expression=script, target={"context": self.tab}, awaitPromise=True
        )
        assert found["type"] == "success", found
        return json.loads(found["result"]["value"])

    def act(self, source, *actions):
        sources = [{"type": source, "id": source, "actions": actions}]
        self.send("input.performActions", context=self.tab, actions=sources)

    def drag(self, x, y, by_px):
        start, end = ({"type": "pointerMove", "x": x + px, "y": y} for px in (0, by_px))
        down, up = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        self.act("pointer", start, down, end, up)

    def type(self, text):
        kinds = ("keyDown", "keyUp")
        self.act("key", *({"type": kind, "value": key} for key in text for kind in kinds))


@pytest.fixture
def firefox(tmp_path):
    try:
        from websockets.sync.client import connect
    except ImportError:
        missing("websockets")
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    if executable is None:
        missing("firefox on PATH")
    (profile := tmp_path / "profile").mkdir()
    # Remote control turns off updates and telemetry. These two keep the rest off the network.
    (profile / "user.js").write_text(
        'user_pref("network.dns.disabled", true);\nuser_pref("network.proxy.type", 0);\n'
    )
    flags = ["--headless", "--no-remote", "--remote-debugging-port=0", "--profile", profile]
    command = [executable, *flags, "about:blank"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = (re.search(r"listening on (ws://\S+)", line) for line in process.stderr)
            with connect(f"{next(filter(None, said))[1]}/session", proxy=None) as socket:
                yield Firefox(socket)
        finally:
            process.kill()


@pytest.mark.slow
def test_the_timeline_draws_zooms_pans_selects_and_searches(firefox, tmp_path):
    path = tmp_path / "opprof.html"
    write_report(path, mixed_results(), lambda _: [("current", device_trace())], {})
    url = f"{path.as_uri()}#test_block"
    firefox.send("browsingContext.navigate", context=firefox.tab, url=url, wait="complete")
    assert firefox.read("(viewer.scrollIntoView(), viewer.dataset.state)") == "ready"

    def gemm():
        return firefox.read("""(() => {
            const slice = timeline.traces[0].slices.find(({ name }) => name === "gemm_kernel");
            const [x, y] = [timeline.xAt(middleNs(slice)), slice.track.top + 1];
            const box = viewer.querySelector("canvas").getBoundingClientRect();
            const colour = [...timeline.painter.pen.getImageData(x, y, 1, 1).data];
            return [Math.round(box.x + x), Math.round(box.y + y + 4), colour];
        })()""")

    x, y, colour = gemm()
    assert len(set(colour[:3])) > 1  # neither blank nor grey
    firefox.act("key", {"type": "keyDown", "value": CONTROL})
    firefox.act("wheel", {"type": "scroll", "x": x, "y": y, "deltaX": 0, "deltaY": -100})
    firefox.act("key", {"type": "keyUp", "value": CONTROL})
    assert firefox.read("timeline.spanNs") < 2_200_000
    firefox.drag(x, y, -50)
    assert gemm()[0] == pytest.approx(x - 50, abs=2)
    firefox.drag(x - 50, y, 0)
    assert firefox.read("timeline.selected.name") == "gemm_kernel"
    firefox.type("/relu_")
    assert (firefox.read("timeline.matches.length"), gemm()[2] != colour) == (2, True)
    firefox.type(ESCAPE)
    assert (firefox.read("viewer.querySelector('input').value"), gemm()[2]) == ("", colour)
    assert firefox.errors == []
