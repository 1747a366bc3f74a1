PYTHON ?= python3
BIN := .venv/bin
SEALED := $(BIN)/python -I tests/support/sealed.py
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint bench protos tools

demo: .venv/.base
	@$(SEALED) $(BIN)/python examples/demo.py

test: tools
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	scripts/generate-protos --check

bench: tools .venv/.bench
	@$(BIN)/python -m benchmarks $(ONLY) $(ARGS)

protos: .venv/.dev
	scripts/generate-protos

tools: .venv/.dev
	@$(BIN)/python -m tests.support.toolbox

.venv/.base: pyproject.toml constraints.txt
	@echo "Installing sandboxd in .venv"
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(INSTALL) .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	@echo "Installing the $* extra in .venv"
	@$(INSTALL) '.[$*]'
	@touch $@
