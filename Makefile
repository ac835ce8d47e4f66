PYTHON ?= python3
# Pinned for development only. Override it to try another, as in `make test TORCH=torch==2.14.1`.
TORCH ?= torch==2.13.0
BIN := .venv/bin
DEMO := cd build/demo && ../../$(BIN)/pytest -q -p no:asyncio -p no:randomly
FUSED := F.scaled_dot_product_attention(q, k, v)
BY_HAND := (q @ k.mT / q.shape[-1] ** 0.5).softmax(dim=-1) @ v

DEVICE ?= cuda
ON_DEVICE := PYTHONPATH="$(CURDIR)/build/gpu/site" $(PYTHON)

QUICK = --quick

.PHONY: demo test test-all lint gpu

demo: .venv/ready
	rm -rf build/demo && mkdir -p build/demo
	cp examples/test_attention.py examples/test_convnet.py examples/test_training.py build/demo
	echo "[pytest]" > build/demo/pytest.ini
	@echo "1. Record baselines for a copy of the examples"
	$(DEMO) --opprof-update
	@echo "2. Edit the copy: attention written by hand, in place of the fused one"
	sed 's|$(FUSED)|$(BY_HAND)|' examples/test_attention.py > build/demo/test_attention.py
	@echo "3. Check it. The old code runs in turns with the new"
	$(DEMO) --opprof --opprof-report=../../reports/opprof.html; test $$? -eq 1
	@echo "The planted regression was caught. The report is $(CURDIR)/reports/opprof.html"

test-all: QUICK =
test test-all: .venv/ready
	$(BIN)/python -m compileall -q pytest_opprof
	$(BIN)/pytest tests -q -n 2 --dist=worksteal $(QUICK)
	$(BIN)/pytest examples -q -n 2 --opprof-work-only --opprof-strict $(if $(QUICK),-k "not small_llm")

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# For a machine with torch, NumPy, SciPy, git and no network: run `make wheels` on one that has,
# and copy wheels/ along. Each stage can be run alone, as in `make gpu STAGES=doctor`.
STAGES ?= tests doctor trial
gpu_tests = -m pytest -q tests/plugin/test_gpu.py
gpu_doctor = -m pytest_opprof.cli doctor --device=$(DEVICE)
gpu_trial = benchmarks/trial run build/gpu/trial --device=$(DEVICE)
gpu: wheels
	rm -rf build/gpu
	$(PYTHON) -m pip install -q --no-index --no-deps --target build/gpu/site wheels/*.whl
	$(ON_DEVICE) -m pip install -q --no-index --no-deps --no-build-isolation --target build/gpu/site .
	status=0; $(foreach stage,$(STAGES),$(ON_DEVICE) $(gpu_$(stage)) || status=1;) exit $$status

WHEELS_PYTHON ?= 3.12
WHEELS_PLATFORM ?= manylinux2014_x86_64
wheels:
	$(PYTHON) -m pip download -q --only-binary=:all: --python-version $(WHEELS_PYTHON) \
		--platform $(WHEELS_PLATFORM) --dest wheels.part \
		filelock hatchling hypothesis jinja2 msgspec platformdirs psutil pytest pytest-xdist
	mv wheels.part wheels

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
