PYTHON ?= python3
BIN := .venv/bin
SEALED := $(BIN)/python -I tests/support/sealed.py
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# Installing compiles these.
C_SOURCES := hatch_build.py $(shell find sandboxd -name '*.[ch]')
# ruff finds only files that end in .py.
PYTHON_SCRIPTS := $(shell grep -ls '^.!.*python' scripts/*)

# Without bytecode, every worker would rewrite and compile every test.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-containers test-vm test-kubernetes test-aarch64 test-cpython node lint bench soak fuzz deb protos tools toolbox base-image

demo: .venv/.base
	@$(SEALED) $(BIN)/python examples/demo.py

test: .venv/.dev
	$(PYTEST) -m "not slow and not container" $(ARGS)

test-slow: toolbox
	$(PYTEST) -m "slow and not container" $(ARGS)

test-containers: base-image
	@$(BIN)/python -m tests.support.toolbox pypi
	$(PYTEST) -m container $(ARGS)

test-vm: .venv/.dev
	@$(BIN)/python -m tests.support.toolbox pythons
	tests/vm/run $(ARGS)

test-kubernetes: node
	PYTHONDONTWRITEBYTECODE=1 $(BIN)/pytest tests/kubernetes $(ARGS)

# The guest and its second disk, built side by side.
node: .venv/.dev
	@$(BIN)/python -m tests.support.toolbox pythons kubernetes
	@tests/vm/boot & $(BIN)/python -m tests.kubernetes.disk; status=$$?; wait $$! && exit $$status

test-aarch64: .venv/.dev
	tests/aarch64/run $(ARGS)

test-cpython: base-image
	@$(BIN)/python -m tests.cpython $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check . $(PYTHON_SCRIPTS)
	$(BIN)/ruff format --check . $(PYTHON_SCRIPTS)
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	scripts/generate-protos --check
	$(BIN)/python scripts/generate-config-reference --check

bench: .venv/.bench tools
	@$(BIN)/python -m benchmarks $(ONLY) $(ARGS)

soak: .venv/.dev
	@$(BIN)/python -m benchmarks.soak $(ARGS)

fuzz: .venv/.fuzz
	@$(BIN)/python -m tests.fuzz $(ARGS)

deb:
	packaging/build-deb dist

protos: .venv/.dev
	scripts/generate-protos

tools: toolbox base-image

toolbox: .venv/.dev
	@$(BIN)/python -m tests.support.toolbox

base-image: .venv/.dev
	@$(BIN)/python -m tests.support.engine

# Each holds the ones before it, so one install is enough.
.venv/.dev: EXTRAS := [dev]
.venv/.dev: INCLUDES := .venv/.base
.venv/.bench: EXTRAS := [dev,bench]
.venv/.bench: INCLUDES := .venv/.base .venv/.dev
.venv/.fuzz: EXTRAS := [dev,fuzz]
.venv/.fuzz: INCLUDES := .venv/.base .venv/.dev

.venv/.base .venv/.dev .venv/.bench .venv/.fuzz: pyproject.toml constraints.txt $(C_SOURCES)
	@echo "Installing sandboxd$(EXTRAS) in .venv"
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(INSTALL) '.$(EXTRAS)'
	@touch $@ $(INCLUDES)
