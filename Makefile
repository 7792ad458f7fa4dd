PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check
UV_INSTALL = $(BIN)/uv pip install --quiet --python $(@D)/bin/python
STUBS := .build/stubs-venv/bin/python
RELEASED := proto/released.binpb
# The folders of tests/ that `make test` leaves to other targets.
OWN_TARGETS := clients compat dashboard embedded engines manual
ENGINES := vllm sglang llamacpp ollama
export CLIENTS ?= clients
NPM_INSTALL = npm install --no-audit --no-fund --no-package-lock --loglevel error --prefix $(@D)
# A CPU build, where pip is set up to find one. The engines' shims rely on these exact versions.
TORCH := torch==2.13.0
NEWEST_PYTHON := 3.15
PRODUCT := pyproject.toml $(shell find control_plane data_plane gen tokenplane -name '*.py')
CONDA := micromamba create --yes --quiet --channel conda-forge --prefix
# Outside programs that .ci/run installs are found before the system's.
export PATH := $(CURDIR)/.build/tools/bin:$(PATH)

.PHONY: run demo test test-dashboard test-embedded test-compat test-clients test-engines test-manual docs reference lint baseline stubs protos bench pins

## Start a control plane, a facade and an embedded engine. ARGS="--engines 2" adds flags.
run: .venv/.run
	exec $(BIN)/tokenplane up $(ARGS)

## Kill an engine in mid-answer, and see the stream continue.
demo: .venv/.run
	$(BIN)/python examples/kill_demo.py

test: .venv/.dev
	$(BIN)/pytest -n 3 --dist loadfile $(OWN_TARGETS:%=--ignore tests/%) $(ARGS)

## Test the dashboard in Chromium.
test-dashboard: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile tests/dashboard $(ARGS)

## Test the embedded engine, which runs a real model.
test-embedded: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile tests/embedded $(ARGS)

## Test with the lowest declared versions, and on the newest Python.
test-compat: .venv/.dev .build/lowest/.done .build/newest-python/.done
	$(BIN)/pytest -n 2 tests/compat $(ARGS)

## Install Codex, Claude Code and OpenCode into .build (1 GB, needs npm), and test with them.
## CLIENTS=clients-newest tests their newest versions instead of those in requirements/clients.txt.
test-clients: .venv/.dev .build/$(CLIENTS)/.done
	$(BIN)/pytest -n 2 tests/clients $(ARGS)

## Install vLLM, SGLang, llama.cpp and Ollama into .build (7 GB), and test against them on the CPU.
test-engines: .venv/.dev $(ENGINES:%=.build/%/.done) .build/$(CLIENTS)/.done
	$(BIN)/python -m tests.engines.servers.models
	tests/engines/isolated $(BIN)/pytest -n 2 --dist loadgroup --timeout 900 tests/engines $(ARGS)

## Run the commands of the manual's guides, and check the site.
test-manual: .venv/.dev .build/stubs-venv/.done docs
	$(BIN)/pytest -n 2 tests/manual $(ARGS)

## Build the manual as a site in .build/site. A broken link is an error.
docs: .build/docs-venv/.done
	NO_MKDOCS_2_WARNING=1 .build/docs-venv/bin/mkdocs build

## Regenerate the reference pages from the settings, routes, protos and metrics.
reference: .venv/.dev .build/stubs-venv/.done
	$(BIN)/python scripts/settings_page.py
	$(BIN)/python -m scripts.reference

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

## Regenerate gen/ from proto/.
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
	$(BIN)/python $(PIP) -c requirements/pins.txt -e '.[engine,kv-events,store,tracing,plot,dev]'
	touch $@ .venv/.run

.build/stubs-venv/.done: requirements/stubs.txt
	$(PYTHON) -m venv .build/stubs-venv
	$(STUBS) $(PIP) -r requirements/stubs.txt
	touch $@

.build/docs-venv/.done: requirements/docs.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) -r $<
	touch $@

.build/lowest/.done: $(PRODUCT) | .venv/.dev
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(UV_INSTALL) --resolution lowest-direct --reinstall-package tokenplane '.[engine]'
	touch $@

.build/newest-python/.done: $(PRODUCT) | .venv/.dev
	@if command -v micromamba >/dev/null; then \
	  { test -x $(@D)/bin/python || $(CONDA) $(CURDIR)/$(@D) python=$(NEWEST_PYTHON); } && \
	  $(UV_INSTALL) --reinstall-package tokenplane . && touch $@; \
	else echo "Without micromamba, Python $(NEWEST_PYTHON) is not installed."; fi

.build/clients/.done: requirements/clients.txt
	mkdir -p $(@D) && $(NPM_INSTALL) $$(cat $<)
	touch $@

.PHONY: .build/clients-newest/.done
.build/clients-newest/.done: requirements/clients.txt
	mkdir -p $(@D) && $(NPM_INSTALL) $$(sed 's/@[^@]*$$/@latest/' $<)
	npm list --prefix $(@D)

.build/vllm/.done: $(wildcard tests/engines/shims/vllm/*.*)
.build/vllm/.done: SHIM := tests/engines/shims/vllm
.build/vllm/.done .build/sglang/.done: .build/%/.done: requirements/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) --no-compile --no-deps uv $(TORCH)
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --no-deps \
	  --reinstall-package vllm-cpu-shim -r requirements/$*.txt $(SHIM)
	touch $@

# Each has an environment of its own: beside llama.cpp, Ollama would load its ggml library and crash.
.build/llamacpp/.done: PACKAGE := llama.cpp=9222=cpu*
.build/ollama/.done: PACKAGE := ollama=0.24.0=cpu*
.build/llamacpp/.done .build/ollama/.done:
	@if command -v micromamba >/dev/null; then $(CONDA) $(CURDIR)/$(@D) '$(PACKAGE)' && touch $@; \
	else echo "Without micromamba, $(PACKAGE) is not installed. A copy on PATH is used."; fi
