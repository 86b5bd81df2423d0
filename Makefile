# Each target sets up what it needs in .venv, so each works alone in a fresh clone.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal
NATIVE := CMakeLists.txt $(wildcard native/*.?pp native/*/*.hpp)

# pip compiles nothing, as most modules are never imported. The others must be compiled once, and
# not again in each of the processes that the tests start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint docs api fuzz bench dist installs clean
.NOTPARALLEL:

demo: .venv/.with-demo
	$(BIN)/python examples/demo.py $(if $(DATA),"$(DATA)")

test: .venv/.with-test
	$(PYTEST)

quick: .venv/.with-test
	$(PYTEST) -m "not slow"

lint: .venv/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.with-docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

api: .venv/.with-test
	$(BIN)/python -m tests.package.surface

fuzz: .venv/.with-test
	$(BIN)/python -m tests.formats.tfrecord.fuzz $(ROUNDS)
	$(BIN)/python -m tests.formats.text_tables.fuzz $(ROUNDS)

bench: .venv/.with-bench
	$(BIN)/python -m benchmarks $(ONLY)

dist: $(BIN)/python
	$(INSTALL) build
	$(BIN)/python -m build

installs:
	$(PYTHON) -m tests.package.installs $(ONLY)

clean:
	rm -rf .venv build dist site

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.feedline: pyproject.toml $(NATIVE) | $(BIN)/python
	$(INSTALL) --no-deps --editable .
	@touch $@

# The stem is an extra of pyproject.toml.
.venv/.with-%: pyproject.toml | .venv/.feedline
	$(BIN)/python .ci/requirements.py $* > $@.txt
	$(INSTALL) --requirement $@.txt
	@touch $@
