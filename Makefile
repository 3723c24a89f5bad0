PYTHON ?= python3
MODEL ?= demo
BIN := .venv/bin

.PHONY: run test test-all gpu-report

run: .venv/.installed
	$(BIN)/impasto serve "$(MODEL)" $(ARGS)

# ARGS goes to pytest, where a later -m replaces this one.
test: SELECTION := -m "not slow"
test test-all: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy & mypy=$$!; \
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder $(SELECTION) $(ARGS); \
	tests=$$?; wait $$mypy && exit $$tests

# ARGS names parts and options: see docs/performance.md.
gpu-report: .venv/.installed-dev
	$(BIN)/python -m benchmarks.gpu_report $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev]"
	touch .venv/.installed $@
