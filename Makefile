PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check
STUBS := .build/stubs-venv/bin/python
RELEASED := proto/released.binpb
# Outside programs that .ci/run installs are found before the system's.
export PATH := $(CURDIR)/.build/tools/bin:$(PATH)

.PHONY: run test lint baseline stubs protos bench pins

## Start a control plane, a facade and an embedded engine. ARGS="--engines 2" adds flags.
run: .venv/.run
	exec $(BIN)/tokenplane up $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

## Needs buf.
lint: .venv/.dev .build/stubs-venv/.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	rm -rf .build/gen && $(STUBS) scripts/stubs.py .build/gen
	diff -r -x __pycache__ gen .build/gen || { echo "gen/ is stale: run 'make stubs'"; exit 1; }
	buf lint
	buf breaking proto --against $(RELEASED) --exclude-imports

## At a release: record the protos that every later change must stay compatible with.
baseline: lint
	buf build --exclude-source-info --path proto/tokenplane -o $(RELEASED)

## Generate gen/ anew from proto/.
stubs: .build/stubs-venv/.done
	rm -rf gen/tokenplane && $(STUBS) scripts/stubs.py gen

## Export the protos with their imports to dist/proto, for other languages.
protos: .build/stubs-venv/.done
	$(STUBS) scripts/stubs.py .build/gen
	rm -rf dist/proto && mkdir -p dist/proto && cp -r proto/tokenplane .build/imports/google dist/proto

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

## Pin what is installed now.
pins: .venv/.dev
	$(BIN)/python -m pip freeze --exclude-editable > requirements/pins.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml requirements/pins.txt | $(BIN)/python
	@echo "Installing into .venv, which takes about a minute."
	$(BIN)/python $(PIP) -c requirements/pins.txt -e '.[engine]'
	touch $@

.venv/.dev: pyproject.toml requirements/pins.txt | $(BIN)/python
	@echo "Installing into .venv, which takes a few minutes."
	$(BIN)/python $(PIP) -c requirements/pins.txt -e '.[engine,tracing,plot,dev]'
	touch $@ .venv/.run

.build/stubs-venv/.done: requirements/stubs.txt
	$(PYTHON) -m venv .build/stubs-venv
	$(STUBS) $(PIP) -r requirements/stubs.txt
	touch $@
