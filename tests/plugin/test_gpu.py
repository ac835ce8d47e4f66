"""The CUDA and ROCm path on a real device. Only counts are checked exactly, never speed."""

import pytest
import torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.real_start,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA or ROCm device"),
]


@pytest.fixture
def live(project):
    project.pytester.makeconftest("")
    return project


def test_kernels_flops_memory_and_syncs(live):
    live.write("""
        def test_step(opprof):
            x = torch.randn(1024, 1024, device="cuda")
            opprof.measure(lambda: x @ x, name="a")
            opprof.measure(lambda: x.sum().item(), name="b")
            opprof.measure(x.neg, name="c", cold_cache=True)
            opprof.measure(torch.ones(8).neg, name="d")
    """)
    matmul, item, cold, host = live.update(subprocess=True).results
    assert (matmul["device"], matmul["flops"], matmul["syncs"]) == ("cuda", 2 * 1024**3, 0)
    assert matmul["time_us"] > 0
    assert matmul["peak_bytes"] >= 4 << 20
    assert (item["syncs"], cold["kernel_count"], host["device"]) == (1, 1, "cpu")


def test_a_graph_replay_has_all_its_kernels(live):
    live.write("""
        def test_step(opprof):
            x, graph = torch.randn(1024, device="cuda"), torch.cuda.CUDAGraph()
            x.sin().cos()
            with torch.cuda.graph(graph):
                x.sin().cos()
            opprof(graph.replay)
    """)
    assert live.check(subprocess=True).only["kernel_count"] == 2


def test_more_work_fails_and_names_its_line(live):
    live.write("""
        def test_step(opprof):
            x = torch.randn(1024, 1024, device="cuda")
            opprof(lambda: [x @ x for _ in range(int(setting("SLOW")))])
    """)
    live.update(subprocess=True)
    result = live.check(subprocess=True, SLOW=3).only
    assert (result["verdict"], result["culprits"][0]["source"]) == ("regressed", "test_it.py:8")
