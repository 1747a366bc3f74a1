PYTHON ?= python3
BIN := .venv/bin
SEALED := $(BIN)/python -I tests/support/sealed.py
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

# Without bytecode, every worker would rewrite and compile every test.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-vm lint bench soak protos tools

demo: .venv/.base
	@$(SEALED) $(BIN)/python examples/demo.py

test: tools
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: tools
	$(PYTEST) -m slow $(ARGS)

test-vm: tools
	tests/vm/run $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	scripts/generate-protos --check
	$(BIN)/python scripts/generate-config-reference --check

bench: tools .venv/.bench
	@$(BIN)/python -m benchmarks $(ONLY) $(ARGS)

soak: tools
	@$(BIN)/python -m benchmarks.soak $(ARGS)

protos: .venv/.dev
	scripts/generate-protos

tools: .venv/.dev
	@$(BIN)/python -m tests.support.toolbox
	@$(BIN)/python -m tests.support.engine

.venv/.base: pyproject.toml constraints.txt
	@echo "Installing sandboxd in .venv"
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(INSTALL) .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	@echo "Installing the $* extra in .venv"
	@$(INSTALL) '.[$*]'
	@touch $@
