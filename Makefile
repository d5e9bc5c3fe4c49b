PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

CUDA_BIN := .venv-cuda/bin
CUDA_READY := .venv-cuda/.ready

TORCHREC := torchrec==1.8.0
# The newest releases go into a folder of each environment. That of FBGEMM needs the newer torch.
NEWEST_TORCHREC := torchrec==1.9.2
NEWEST_FBGEMM := fbgemm-gpu-cpu==1.9.0
TORCHREC_BIN := .venv-torchrec/bin
TORCHREC_READY := .venv-torchrec/.ready

.PHONY: demo demo-sasrec demo-stream demo-serving demo-cpp demo-torchrec test test-cuda test-newest fuzz matrix matrix-quick lint bench

# Two test processes share two cores, where a thread that spins only holds the other one up.
test test-cuda fuzz matrix matrix-quick: export OMP_WAIT_POLICY := passive

demo: $(READY)
	$(BIN)/python examples/movielens.py

demo-sasrec: $(READY)
	$(BIN)/python examples/sasrec.py

demo-stream: $(READY)
	$(BIN)/python -m examples.stream

demo-serving: $(READY)
	$(BIN)/python -m examples.serving

# Trains, quantizes and exports a model, and builds and runs a C++ server for it.
demo-cpp: $(READY)
	$(BIN)/python -m examples.deploy

# In an environment that never had the FBGEMM wheel.
demo-torchrec: $(TORCHREC_READY)
	$(TORCHREC_BIN)/python -m pip check
	$(TORCHREC_BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/dlrm.py

test: $(READY) .venv/newest/.ready
	$(BIN)/python -m pytest -n 2

# Needs no GPU: builds the CUDA kernels with nvcc, then runs their source on the host.
# CASES=10 runs at most so many cases of each test.
SAMPLE := $(if $(CASES),-p tests.sampling --cases $(CASES))
test-cuda: $(READY) $(CUDA_READY)
	$(CUDA_BIN)/python -m pytest -n 2 $(SAMPLE) tests/nvcc
	$(BIN)/python -m tests.stand_in -n 2 $(SAMPLE)

# The drop-in beside FBGEMM 1.9's wheel: all names and signatures, and what is new since 1.8.
test-newest: $(READY) .venv-cuda/newest/.ready
	PYTHONPATH=.venv-cuda/newest $(CUDA_BIN)/python -m pytest \
	  tests/compat/test_surface.py tests/compat/test_configs.py tests/compat/test_patches.py \
	  tests/compat/test_requests.py tests/compat/training/test_wheel.py \
	  -k 'surface or configs or wheel_uses or grouped or rmsprop or signatures'
	$(BIN)/python -m pytest tests/test_benchmarks.py -k newest

# Valid and damaged input, under the sanitizers. SEEDS=1000 is a long run.
SEEDS ?= 12
fuzz: $(READY)
	$(BIN)/python -m tests.fuzz -n 2 $(SAMPLE) --fuzz-seeds $(SEEDS)

# Other compilers, instruction sets, CUDA toolkits, and versions of torch and Python. Installs 30 GB.
matrix: $(READY)
	scripts/check-toolchains
	scripts/check-toolkits
	scripts/check-versions

matrix-quick: $(READY)
	scripts/check-toolchains --quick
	scripts/check-toolkits --quick
	scripts/check-versions --quick

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	find fbgemm_jit tests benchmarks examples -name '*.h' -o -name '*.cpp' | xargs $(BIN)/clang-format --dry-run -Werror
	if hash actionlint 2>/dev/null; then actionlint; fi

bench: $(READY) .venv-cuda/newest/.ready
	$(BIN)/python -m benchmarks

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	$(BIN)/python -m pip install --quiet --no-deps $(TORCHREC)
	touch $@

$(CUDA_READY): pyproject.toml requirements-cuda.txt
	$(PYTHON) -m venv .venv-cuda
	$(CUDA_BIN)/python -m pip install --quiet --no-compile -r requirements-cuda.txt -e ".[cuda]"
	touch $@

.venv/newest/.ready: $(READY) Makefile
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) $(NEWEST_TORCHREC)
	touch $@

.venv-cuda/newest/.ready: $(CUDA_READY) Makefile
	rm -rf $(@D)
	$(CUDA_BIN)/python -m pip install --quiet --no-deps --target $(@D) $(NEWEST_FBGEMM)
	touch $@

$(TORCHREC_READY): pyproject.toml companion/pyproject.toml companion/fbgemm_gpu/__init__.py
	$(PYTHON) -m venv .venv-torchrec
	$(TORCHREC_BIN)/python -m pip install --quiet torch==2.13.0 -e . ./companion $(TORCHREC)
	touch $@
