PYTHON ?= python3
# To use an environment that is already installed, as on a compute node: make gpu-check RUN=python3
RUN ?= .venv/bin/python
READY = $(if $(filter .venv/%,$(RUN)),.venv/.$(1))

.PHONY: run test lint bench gpu-check

run: $(call READY,core)
	$(RUN) -m hpcflow_cli run workflows/pion.yaml

test: $(call READY,dev) $(call READY,dask-cuda)
	$(RUN) -m pytest -m "not gpu"
	$(RUN) -m tests.simulated_gpu 0,1 $(RUN) -m pytest -m gpu

lint: .venv/.dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: $(call READY,peers)
	$(RUN) -m benchmarks

CUDA ?= cuda13
# Its environment is apart from .venv, because dask-cuda pins an older Dask, and dev brings CUDA 13.
gpu-check: $(if $(filter .venv/%,$(RUN)),.venv-$(CUDA)/.ready)
	PYTHONPATH="$(CURDIR):$(CURDIR)/cli$${PYTHONPATH:+:$$PYTHONPATH}" $(RUN:.venv/%=.venv-$(CUDA)/%) -m benchmarks.gpu_check

.venv-%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[$*]' hypothesis pytest pytest-timeout pytest-xdist
	touch $@

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

# For the simulated GPU, which runs under the real dask-cuda and the Dask that it pins.
.venv/.dask-cuda: Makefile | .venv/bin/python
	rm -rf .venv/dask-cuda
	.venv/bin/python -m pip install --quiet --no-deps --target .venv/dask-cuda \
		dask-cuda==26.10.0 dask==2026.7.1 distributed==2026.7.1
	touch $@

.venv/.%: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
