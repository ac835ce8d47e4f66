PYTHON ?= python3
# Pinned for development only. Override it to try another, as in `make test TORCH=torch==2.14.1`.
TORCH ?= torch==2.13.0
BIN := .venv/bin
DEMO := cd build/demo && ../../$(BIN)/pytest -q
FUSED := F.scaled_dot_product_attention(q, k, v)
BY_HAND := (q @ k.mT / q.shape[-1] ** 0.5).softmax(dim=-1) @ v

.PHONY: demo test lint

demo: .venv/ready
	rm -rf build/demo && mkdir -p build/demo
	cp examples/test_*.py build/demo && echo "[pytest]" > build/demo/pytest.ini
	@echo "1. Record baselines for a copy of the examples"
	$(DEMO) --opprof-update
	@echo "2. Edit the copy: attention written by hand, in place of the fused one"
	sed 's|$(FUSED)|$(BY_HAND)|' examples/test_attention.py > build/demo/test_attention.py
	@echo "3. Check it. The old code runs in turns with the new"
	$(DEMO) --opprof --opprof-report=../../reports/opprof.html; test $$? -eq 1
	@echo "The planted regression was caught. The report is $(CURDIR)/reports/opprof.html"

test: .venv/ready
	$(BIN)/python -m compileall -q pytest_opprof
	$(BIN)/pytest -q -n 2
	$(BIN)/pytest examples -q --opprof-work-only --opprof-strict

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
