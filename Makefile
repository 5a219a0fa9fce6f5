PYTHON ?= python3
BIN := .venv/bin
# One more than two cores, since tests also wait for servers, signals and the disk.
PYTEST := $(BIN)/python -m pytest --numprocesses=3

# Container images often set this. Each interpreter that a test starts would compile Feedline anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-bounds lint bench gpu clean

demo: .venv/.has-base
	$(BIN)/python examples/demo.py

quick: .venv/.has-dev
	$(PYTEST) --dist=worksteal -m "not slow"

# Slow tests come first, and are dealt one at a time unless they share an `xdist_group`.
test: .venv/.has-dev
	$(PYTEST) --dist=loadgroup

# Cached kernels do not know how they were compiled, so these get a cache of their own.
test-bounds: .venv/.has-dev
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(CURDIR)/.venv/checked-kernels \
		$(PYTEST) --dist=worksteal -m kernels

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks --publish

gpu: .venv/.has-dev
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python -m benchmarks gpu

clean:
	rm -rf .venv out

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
