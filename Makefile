PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench clean

demo: .venv/.has-base
	$(BIN)/python examples/demo.py

test: .venv/.has-dev
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks --publish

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
