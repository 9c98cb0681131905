PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test test-all lint docs install

run: $(INSTALLED)
	$(BIN)/python train_agent.py --env ViTPrune-v0 $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest $(ARGS) --numprocesses 2 --dist loadfile

test-all: override ARGS += -m ""
test-all: test

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/make_reference.py

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
