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


@pytest.mark.parametrize("grad", [False, True])
def test_reduce_overhead_replays_a_graph_and_gives_a_result_that_can_be_read(live, grad):
    live.write(f"""
        def test_step(opprof):
            model, x = torch.nn.Linear(256, 256).cuda(), torch.randn(64, 256, device="cuda")
            with torch.set_grad_enabled({grad}):
                out = opprof(torch.compile(model, mode="reduce-overhead"), x)
                torch.testing.assert_close(out, model(x), atol=1e-2, rtol=1e-2)
    """)
    run = live.check(subprocess=True)
    assert (run.ret, run.only["peak_bytes"], "CUDA graph" in run.text) == (0, None, True)


def test_recompiles_are_counted_under_fullgraph(live):
    live.write("""
        def test_step(opprof):
            step = torch.compile(lambda x: x.neg(), fullgraph=True, dynamic=False)
            for number in opprof.steps():
                step(torch.ones(1 + (number > 20), device="cuda"))
    """)
    assert live.check(subprocess=True).only["recompiles"] == 1


def test_a_model_of_most_of_the_memory_is_compared_with_its_old_code(live):
    source = """
        @pytest.fixture(scope="module")
        def model():
            size_bytes = int(0.6 * torch.cuda.mem_get_info()[1])
            return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
        def test_step(opprof, model):
            opprof(torch.cuda._sleep, CYCLES)
    """
    live.write(source.replace("CYCLES", "2_000_000"))
    live.commit()
    live.write(source.replace("CYCLES", "3_000_000"))
    assert live.run("--opprof-against=HEAD", runs=3, subprocess=True).only["verdict"] == "regressed"
