PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find specrouter/backends/native/csrc -type f)

.PHONY: serve reinstall test test-benchmarks test-builds test-clients test-gpu test-replicas test-sanitized lint format wheels

# For example: make serve ARGS="smollm2-small --port 8080" EXTRAS="embeddings torchao"
COMMA := ,
serve: .venv/built $(addprefix .venv/extra-,$(subst $(COMMA), ,$(EXTRAS)))
	$(BIN)/specrouter serve $(ARGS)

# Builds the C++ again, as is needed once a missing compiler has been installed.
reinstall:
	rm -f .venv/built
	$(MAKE) .venv/built

# A worker for each core. Their idle threads sleep, or they would spin on each other's cores.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest \
    --numprocesses auto --maxprocesses 4 --dist loadfile

test: .venv/installed
	$(PYTEST) -m "not benchmarks and not builds and not clients and not replicas" $(ARGS)

# Every benchmark, briefly and on tiny models.
test-benchmarks: .venv/installed
	$(PYTEST) -m benchmarks tests/test_benchmarks.py $(ARGS)

test-builds: .venv/installed .venv/extra-cross
	$(PYTEST) -m builds $(ARGS)

test-replicas: .venv/installed
	$(BIN)/pytest -m replicas tests/deployment $(ARGS)

# The real Codex, opencode and Claude Code. Needs Linux, npm, bubblewrap and iproute2.
test-clients: .venv/installed build/clients/installed
	NEED_PROGRAMS=1 $(BIN)/pytest tests/clients $(ARGS)

build/clients/installed: tests/clients/package.json
	mkdir -p $(@D) && cp $< $(@D)
	npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund
	touch $@

# Needs only a Python that has torch, Triton, transformers, accelerate and pytest: no network and no
# build. TINY=1 rehearses it on tiny models, in Triton's interpreter if there is no GPU.
GPU_PYTHON ?= $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
TINY_TORCH := --target random:micro --tokens 4 --repeats 1
TINY_GPU := --target random:micro --draft random:nano --prompt 4 --tokens 3 --requests 2 --repeats 1
test-gpu:
	$(GPU_PYTHON) -m pytest --confcutdir=tests/gpu tests/gpu
	$(GPU_PYTHON) -m benchmarks.launches
	$(GPU_PYTHON) -m benchmarks.torch_backend $(if $(TINY),$(TINY_TORCH),--target random:1b)
	$(GPU_PYTHON) -m benchmarks.gpu $(if $(TINY),$(TINY_GPU)) $(ARGS)

# The native tests, on a build with AddressSanitizer and UBSan. Needs GCC. The kernels are many
# times slower there, so the long runs of test_local_layers.py are left to `make test`.
test-sanitized: .venv/installed
	rm -rf build/sanitized
	$(BIN)/pip install --quiet --no-deps --target build/sanitized . \
	    --config-settings cmake.define.SPECROUTER_SANITIZE=ON
	SANITIZED_CORE=$$(ls build/sanitized/specrouter/backends/native/_core*.so) \
	    LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -p tests.sanitized --capture=sys \
	    tests/backends/test_native.py tests/backends/test_blocks.py tests/models/test_gguf.py \
	    tests/kv/test_local_layers.py::test_each_family_drafts_for_itself_and_changes_no_token \
	    tests/kv/test_transcript.py tests/speculation/test_exactness.py -k "not real and not second_start"

# One wheel for this kind of machine and every supported Python. On Linux, auditwheel reads which
# symbols it needs, and gives it the oldest manylinux tag that has them all.
DIST ?= dist
WHEELS := build/wheels
wheels: $(WHEELS)/tools/installed
	rm -rf $(WHEELS)/made
	$(WHEELS)/tools/bin/python -m build --outdir $(WHEELS)/made --config-setting wheel.py-api=cp311
ifeq ($(shell uname),Linux)
	PATH="$(CURDIR)/$(WHEELS)/tools/bin:$$PATH" auditwheel repair --wheel-dir $(DIST) $(WHEELS)/made/*.whl
else
	mkdir -p $(DIST) && cp $(WHEELS)/made/*.whl $(DIST)
endif

$(WHEELS)/tools/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install build "auditwheel; sys_platform == 'linux'" "patchelf; sys_platform == 'linux'"
	touch $@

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

# What serving needs. On Linux, torch's CUDA build brings Triton with it.
.venv/built: .venv/created pyproject.toml CMakeLists.txt $(NATIVE)
	$(BIN)/pip install --editable .
	touch $@

# An extra's packages are named one by one, because pip would compile the C++ again for ".[extra]".
# The project's own are named too, so that pip keeps them within their bounds.
define LIST_EXTRA
import sys, tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
name, extras = sys.argv[1], project["optional-dependencies"]
if name not in extras:
    sys.exit(f"There is no extra named {name}; choose from {', '.join(extras)}")
print(*project["dependencies"], *extras[name], sep="\n")
endef
.venv/extra-%: export SCRIPT = $(LIST_EXTRA)
.venv/extra-%: pyproject.toml | .venv/built
	@$(BIN)/python -c "$$SCRIPT" $* > $@.txt
	$(BIN)/pip install --requirement $@.txt
	mv $@.txt $@ && touch $@

# What the tests need.
.venv/installed: .venv/built .venv/extra-dev
	touch $@
