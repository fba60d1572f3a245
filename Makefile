PYTHON ?= python3
BIN := .venv/bin
PYTEST_ARGS ?= -q -n 2 --dist loadfile
# A version, which uv fetches if the machine lacks it, or the path of an interpreter.
NEWEST_PYTHON ?= 3.15
LOWEST_PYTHON ?= 3.11
NEWEST_ENV ?= .venv-newest
LOWEST_ENV ?= .venv-lowest
UV ?= .venv-uv/bin/uv

.PHONY: demo test test-newest test-lowest manual bench

demo: .venv/.base
	$(BIN)/dubito demo $(if $(INPUT),"$(INPUT)")

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_ARGS)

test-newest: $(filter .venv-uv/%,$(UV))
	$(call test_in,$(NEWEST_ENV),$(NEWEST_PYTHON),highest)

test-lowest: $(filter .venv-uv/%,$(UV))
	$(call test_in,$(LOWEST_ENV),$(LOWEST_PYTHON),lowest-direct)

define test_in
	$(UV) venv -q --clear --python "$(2)" "$(1)"
	$(UV) pip install -q --python "$(1)" --resolution $(3) -e ".[backends,test]"
	OMP_NUM_THREADS=1 "$(1)/bin/pytest" $(PYTEST_ARGS)
endef

manual: .venv/.dev
	$(BIN)/mkdocs build

bench: .venv/.bench
	$(BIN)/python -m benchmarks.suite
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.one_pass
	$(BIN)/python -m benchmarks.summary
	$(BIN)/python -m benchmarks.draws
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.metrics
	$(BIN)/python -m benchmarks.mcmc

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv-uv/bin/uv:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install -q uv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@ .venv/.base

# baal itself asks for all of Jupyter, which the benchmark does not use.
.venv/.bench: .venv/.dev
	$(BIN)/python -m pip install -q torch-uncertainty==0.13.0 lightning seaborn structlog torchmetrics emcee pyro-ppl
	$(BIN)/python -m pip install -q --no-deps baal==2.1.0
	touch $@
