# Each target sets up what it needs in .venv, so each works alone in a fresh clone.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal
SOURCES := pyproject.toml CMakeLists.txt $(wildcard native/*.?pp native/*/*.hpp)

.PHONY: demo test quick lint fuzz bench clean

demo: .venv/.demo
	$(BIN)/python examples/demo.py $(if $(DATA),"$(DATA)")

test: .venv/.test
	$(PYTEST)

quick: .venv/.test
	$(PYTEST) -m "not slow"

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/.test
	$(BIN)/python -m tests.tfrecord.fuzz $(ROUNDS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ONLY)

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The stem is an extra of pyproject.toml. Installing again also rebuilds the native module.
.venv/.%: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]"
	@touch $@
