PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint faults bench

$(BIN)/farm: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/tools: $(BIN)/farm
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

demo: $(BIN)/farm
	cd examples/calibrate && PATH="$(CURDIR)/$(BIN):$$PATH" ./demo.sh

test: .venv/tools
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

lint: .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict farm workers benchmarks examples
	$(BIN)/lint-imports --no-cache

faults: $(BIN)/farm
	$(BIN)/python -m benchmarks.simulator.faults 20000

bench: .venv/tools
	$(BIN)/python -m benchmarks.install
	$(BIN)/python -m benchmarks
