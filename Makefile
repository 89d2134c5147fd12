PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find specrouter/models/native/csrc -type f)

.PHONY: serve test lint format

# For example: make serve ARGS="smollm2-small --port 8080"
serve: .venv/installed
	$(BIN)/specrouter serve $(ARGS)

test: .venv/installed
	$(BIN)/pytest $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE)

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0
	touch $@

.venv/installed: .venv/created pyproject.toml CMakeLists.txt $(NATIVE)
	$(BIN)/pip install --editable ".[dev]"
	touch $@
