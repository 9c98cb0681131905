PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
RESULTS := benchmarks/results

.PHONY: run test test-all lint docs benchmarks install

run: $(INSTALLED)
	$(BIN)/python train_agent.py --env ViTPrune-v0 $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest $(ARGS) --numprocesses 2 --dist worksteal

test-all: override ARGS += -m ""
test-all: test

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/make_reference.py

# Each step skips what benchmarks/results has. To measure a figure again, delete its file.
benchmarks: $(INSTALLED)
	$(BIN)/python -m benchmarks.beyond_int8 $(ARGS)
	$(BIN)/python -m benchmarks.joint $(ARGS) --workload resnet18-steel --speedup 7 --fewer-params 90 --recovery-minutes 0.5
	test -f $(RESULTS)/policy.json || $(BIN)/python -m benchmarks.policy
	test -f $(RESULTS)/leaderboard.json || $(BIN)/vitprune leaderboard --evaluations 6 12 --out $(RESULTS)
	$(BIN)/python -m benchmarks.frontier $(ARGS)
	$(BIN)/python -m benchmarks.pages

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --editable ".[dev]"
	touch $@
