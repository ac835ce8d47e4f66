"""Plants changes in real models, and checks that each failure's first three lines name the cause.

python benchmarks/real_models      needs transformers; downloads MiniLM and distilgpt2
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as ET
from pathlib import Path

EXPECTED = {
    "test_eager_attention": ["no longer calls", "aten::scaled_dot_product_attention"],
    "test_no_cache": ["same calls on larger shapes", "GFLOP"],
    "test_contiguous": ["aten::contiguous", "test_suite.py:", "encoder.layer.*.intermediate"],
    "test_double": ["float to double"],
    "test_missing_no_grad": ["grad mode is now on", "no_grad"],
    "test_item": ["syncs 0 -> 120", "aten::item"],
    "test_slower_python": ["into Python", "validate_requests"],
    "test_retained": ["each step retains", "aten::layer_norm"],
    "test_graph_break": ["graph break", "print"],
    "test_recompile": ["recompiled: pool"],
    "test_good_cache": ["peak memory", "aten::cat"],  # no gain in time excuses a higher peak
    "test_good_clone": None,
}


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(Path(__file__).with_name("suite.py"), folder / "test_suite.py")
        pytest = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=no",
            "-p",
            "no:randomly",
            "-p",
            "no:asyncio",
        ]
        subprocess.run([*pytest, "--opprof-update"], cwd=folder, check=True)
        flags = ["--opprof", "--junitxml=junit.xml", "--opprof-json=results.json"]
        suite = folder / "test_suite.py"
        suite.write_text(suite.read_text().replace("PLANTED = False", "PLANTED = True"))
        subprocess.run([*pytest, *flags], cwd=folder)
        cases = {case.get("name"): case for case in ET.parse(folder / "junit.xml").iter("testcase")}
        results = json.loads((folder / "results.json").read_text())["results"]
    verdicts = {result["test"].partition("::")[2]: result["verdict"] for result in results}
    right = 0
    for test, words in EXPECTED.items():
        message = cases[test].findtext("failure", "")
        first_lines = "\n".join(message.splitlines()[:3])
        if words is None:
            ok = not message and verdicts[test] in ("improved", "unchanged", "inconclusive")
        else:
            ok = verdicts[test] == "regressed" and all(word in first_lines for word in words)
        right += ok
        print(f"\n{'right' if ok else 'WRONG'}: {test}\n{first_lines or verdicts[test]}")
    print(f"\n{right} of {len(EXPECTED)} right")
    return int(right < len(EXPECTED))


if __name__ == "__main__":
    sys.exit(main())
