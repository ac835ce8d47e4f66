PYTHON ?= python3
# Pinned for development only. Override it to try another, as in `make test TORCH=torch==2.14.1`.
TORCH ?= torch==2.13.0
BIN := .venv/bin
DEMO := $(BIN)/pytest examples -q --opprof-baselines=build/demo-baselines

.PHONY: demo test lint

demo: .venv/ready
	rm -rf build/demo-baselines
	@echo "1. Record baselines for the examples"
	$(DEMO) --opprof-update
	@echo "2. Swap fused attention for a hand-written one, and measure again"
	PLANT_REGRESSION=1 $(DEMO) --opprof; test $$? -eq 1
	@echo "The planted regression was caught. The report is $(CURDIR)/reports/opprof.html"

test: .venv/ready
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
