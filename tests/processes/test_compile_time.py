"""Cold compilation in further processes. Torch's own clock is replaced by the model's figure."""

import pytest

TEST = """
    from pathlib import Path
    import model
    from pytest_opprof.model.timing import CompileTime
    from pytest_opprof.record.torch_private import dynamo

    @pytest.mark.perf(compile_time=True, explain=False)
    def test_step(opprof, monkeypatch):
        monkeypatch.setattr(dynamo, "add_up", lambda _: CompileTime(model.COMPILE_US, 0, 0, "cold"))
        cache = os.environ["TORCHINDUCTOR_CACHE_DIR"]
        if cache != os.environ["USUAL"]:
            assert not os.listdir(cache)
            with open(os.environ["LOG"], "a") as log:
                print(cache, file=log)
        step, x = torch.compile(lambda x: x.sin(), backend="eager"), torch.ones(4)
        opprof(lambda: (spend(1000), step(x)))
"""


@pytest.mark.slow
def test_cold_compilations_are_paired_and_only_when_the_code_differs(project, tmp_path):
    log, usual = tmp_path / "log", tmp_path / "cache"
    env = {"LOG": log, "USUAL": usual, "TORCHINDUCTOR_CACHE_DIR": usual}
    project.write(TEST)
    project.write("COMPILE_US = 1_000_000", "model.py")
    assert project.update(**env).only["stored"]
    assert project.check(runs=None, **env).only["verdict"] == "unchanged"
    assert len(log.read_text().splitlines()) == 1

    project.write("COMPILE_US = 3_000_000", "model.py")
    result = project.check(runs=2, **env).only
    assert (result["verdict"], result["metric"]) == ("regressed", "compile_us")
    assert (result["compile_us"], result["baseline_compile_us"]) == (3_000_000, 1_000_000)
    assert len(set(log.read_text().splitlines())) == 1 + 2 * 2
