PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup test test-lowest types lint demo bench

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[train,serve,dev]"
	touch $@

test: setup
	$(MAKE) --jobs 2 --output-sync types lint
	$(BIN)/python -m compileall -q acquisition drivers hardware_sim positioning
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

# The tests with every dependency at its lower bound in pyproject.toml. Not part of CI.
# Matplotlib 3.8 and Typer 0.19 call functions that later pyparsing and Click deprecate, and the
# tests fail on any warning.
LOWEST := .venv/lowest
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	sed -n 's/^    "\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/constraints.txt "pyparsing<3.3" "click<8.3" \
		--editable ".[train,serve,dev]"
	$(LOWEST)/bin/pytest --numprocesses 3 --dist loadfile

types: setup
	$(BIN)/mypy

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 -p acquisition -p drivers
	$(BIN)/lint-imports

demo: setup
	rm -rf demo
	$(BIN)/acquire scan --testbed ura --grid 5mm --users 4 --area 100mm --out demo/scan.h5
	$(BIN)/acquire scan --testbed ura --random 100 --area 100mm --out demo/test.h5
	$(BIN)/positioning train demo/scan.h5 --out demo/model
	$(BIN)/positioning evaluate demo/model demo/test.h5 --out demo
	$(BIN)/acquire report demo/scan.h5
	@echo "Open demo/report.html and demo/scan.html, or run: $(BIN)/positioning serve demo/model --testbed ura"

# TensorFlow needs an older h5py than ours, so that peer has an environment of its own.
.venv/keras:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet tensorflow-cpu==2.22.1

bench: setup .venv/keras
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	$(BIN)/python -m benchmarks
