PYTHON ?= python3
# To use an environment that is already installed, as on a compute node: make gpu-check RUN=python3
RUN ?= .venv/bin/python
READY = $(if $(filter .venv/%,$(RUN)),.venv/.$(1))

.PHONY: run test lint bench gpu-check

run: $(call READY,core)
	$(RUN) -m hpcflow_cli run workflows/pion.yaml

test: $(call READY,dev)
	$(RUN) -m pytest

lint: .venv/.dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: $(call READY,peers)
	$(RUN) -m benchmarks

CUDA ?= cuda13
gpu-check: $(call READY,dev) $(call READY,$(CUDA))
	$(RUN) -m benchmarks.gpu_check

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/.%: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
