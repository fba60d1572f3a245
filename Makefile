PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test manual bench

demo: .venv/.base
	$(BIN)/dubito demo $(if $(INPUT),"$(INPUT)")

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

manual: .venv/.dev
	$(BIN)/mkdocs build

bench: .venv/.bench
	$(BIN)/python -m benchmarks.suite
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.one_pass
	$(BIN)/python -m benchmarks.draws
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.metrics
	$(BIN)/python -m benchmarks.mcmc

$(BIN)/python:
	$(PYTHON) -m venv .venv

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
