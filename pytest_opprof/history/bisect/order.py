"""What `opprof bisect` and the pytest processes that it starts tell each other, in files."""

from __future__ import annotations

from msgspec import Struct

#: Holds the path of the order.
ORDER_VARIABLE = "OPPROF_BISECT_ORDER"
#: Beside the order: a line of JSON for each measurement, with pytest's rootdir and the result.
FINDINGS = "findings.jsonl"
#: Beside a commit's folder: why what ran there was not that commit's code.
REFUSAL = "refusal.txt"


class Order(Struct):
    work_tree: str
    commits: dict[str, str]  # by the folder into which each is unpacked
    tests: list[str]  # the only ones to run; all, if it is empty
    shared: list[str] = []  # the work tree's opprof_shared_paths
