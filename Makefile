# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-all test-oldest gpu-check lint

demo: $(READY)
	$(BIN)/locality train quickstart

# TESTS=... passes arguments to pytest.
test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal $(TESTS)

# Adds the tests that are slow or download models.
test-all:
	$(MAKE) test TESTS='-m ""'

# The tests on the lowest version of every dependency, with the wheel installed beside them.
test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/floors.txt ".[test]"
	.venv-oldest/bin/pytest -n 2 --dist worksteal $(TESTS)

# It installs nothing, so that it runs offline: in .venv if there is one, and else on the machine's own torch.
gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv-oldest/.ready: pyproject.toml
	test -x .venv-oldest/bin/python || $(PYTHON) -m venv .venv-oldest
	sed -n '/^dependencies/,/^]/s/ *"\([^>]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml > .venv-oldest/floors.txt
	.venv-oldest/bin/pip install --quiet --requirement .venv-oldest/floors.txt
	touch $@
