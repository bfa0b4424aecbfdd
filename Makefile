# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-all lint

demo: $(READY)
	$(BIN)/locality train quickstart

# TESTS=... passes arguments to pytest.
test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal $(TESTS)

# Adds the tests that are slow or download models.
test-all:
	$(MAKE) test TESTS='-m ""'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@
