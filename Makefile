PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

CUDA_BIN := .venv-cuda/bin
CUDA_READY := .venv-cuda/.ready

.PHONY: demo demo-serving test test-cuda lint bench

demo: $(READY)
	$(BIN)/python examples/movielens.py

demo-serving: $(READY)
	$(BIN)/python -m examples.serving

test: $(READY)
	$(BIN)/python -m pytest -n 2

# Needs no GPU: builds the CUDA kernels with nvcc, then runs their source on the host.
test-cuda: $(READY) $(CUDA_READY)
	$(CUDA_BIN)/python -m pytest -n 2 tests/nvcc
	$(BIN)/python -m tests.stand_in -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find fbgemm_jit tests -name '*.h' -o -name '*.cpp' | xargs $(BIN)/clang-format --dry-run -Werror

bench: $(READY)
	$(BIN)/python -m benchmarks

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@

$(CUDA_READY): pyproject.toml requirements-cuda.txt
	$(PYTHON) -m venv .venv-cuda
	$(CUDA_BIN)/python -m pip install --quiet --no-compile -r requirements-cuda.txt -e .
	touch $@
