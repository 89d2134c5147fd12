PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find specrouter/backends/native/csrc -type f)

.PHONY: serve test test-builds test-gpu test-sanitized lint format

# For example: make serve ARGS="smollm2-small --port 8080"
serve: .venv/installed
	$(BIN)/specrouter serve $(ARGS)

# A worker for each core. Their idle threads sleep, or they would spin on each other's cores.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest \
    --numprocesses auto --maxprocesses 4 --dist loadfile

test: .venv/installed
	$(PYTEST) -m "not builds" $(ARGS)

test-builds: .venv/installed
	$(PYTEST) -m builds $(ARGS)

# Needs only a Python that has torch, Triton, transformers and pytest: no network and no build.
GPU_PYTHON ?= $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
test-gpu:
	$(GPU_PYTHON) -m pytest --confcutdir=tests/gpu tests/gpu
	$(GPU_PYTHON) -m benchmarks.launches
	$(GPU_PYTHON) -m benchmarks.torch_backend --target random:1b
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# The native tests, on a build with AddressSanitizer and UBSan. Needs GCC. The kernels are many
# times slower there, so the long runs of test_near.py are left to `make test`.
test-sanitized: .venv/installed
	rm -rf build/sanitized
	$(BIN)/pip install --quiet --no-deps --target build/sanitized . \
	    --config-settings cmake.define.SPECROUTER_SANITIZE=ON
	SANITIZED_CORE=$$(ls build/sanitized/specrouter/backends/native/_core*.so) \
	    LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -p tests.sanitized --capture=sys \
	    tests/backends/test_native.py tests/backends/test_blocks.py tests/models/test_gguf.py \
	    tests/kv/test_near.py::test_each_family_drafts_for_itself_and_changes_no_token \
	    tests/kv/test_transcript.py tests/speculation/test_exactness.py -k "not real and not second_start"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) tests/backends/*.cpp
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE) tests/backends/*.cpp

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0
	touch $@

.venv/installed: .venv/created pyproject.toml CMakeLists.txt $(NATIVE)
	$(BIN)/pip install --editable ".[dev]"
	touch $@
