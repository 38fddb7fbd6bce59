# Each target installs what it needs into .venv. It needs Python 3.14 or later and a C compiler.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PEERS := build/peers
TOOLS := build/platforms/tools
BUILD_INPUTS := pyproject.toml setup.py $(shell find csrc -type f)
DEEPSPEED := --no-build-isolation deepspeed==0.20.4  # its build looks at the installed torch
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Tests start many processes, which would otherwise each compile the package.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile --no-loadscope-reorder
INTEGRATION := tests/backends/cuda tests/backends/numba/test_numba_cache.py tests/mpi \
    tests/torch/test_torch_distributed.py
PLATFORM_TESTS := $(addprefix test-,wheel floors newest free-threaded windows macos workflow)

.PHONY: $(PLATFORM_TESTS) test-platforms
.PHONY: demo test test-integration test-slow test-c lint stubs bench gpu clean

demo: $(VENV)/installed-plot
	$(BIN)/fastopt demo

test: $(VENV)/installed-test
	$(PYTEST) $(addprefix --ignore=,$(INTEGRATION))

test-integration: $(VENV)/installed-test
	$(PYTEST) $(INTEGRATION)

test-slow: $(VENV)/installed-deepspeed
	$(BIN)/pytest -m "slow and not gpu" --numprocesses=2 --dist=loadfile

# Also needs clang, qemu-user and an AArch64 cross compiler: .ci/run names the Debian packages.
test-c: $(VENV)/installed-test
	$(MAKE) -C tests/c -j$(shell getconf _NPROCESSORS_ONLN) PYTHON=$(CURDIR)/$(BIN)/python

# Other systems and versions: docs/platforms.md says what each checks, and what they need.
test-platforms $(PLATFORM_TESTS): test-%: $(TOOLS)/ready
	PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" $(MAKE) --output-sync=target -C tests/platforms $*

$(TOOLS)/ready: tests/platforms/tools.txt
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/python -m pip install --quiet --requirement $<
	touch $@

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Writes the optimizer classes out for editors, after a change to a rule's declaration.
stubs: $(VENV)/installed-test
	$(BIN)/python tests/stubs.py

# Rewrites the tables and the charts in docs/performance.md. Let nothing else run meanwhile.
bench: $(VENV)/installed-test $(PEERS)/ready
	PATH="$(CURDIR)/$(PEERS)/bin:$$PATH" $(PEERS)/bin/pytest bench/test_cases.py --benchmark-quiet \
	    --benchmark-json=build/bench.json
	$(PEERS)/bin/python -m bench.report build/bench.json --docs
	$(BIN)/python -m bench.torch_loop
	$(BIN)/python -m bench.backward
	$(BIN)/python -m bench.muon
	$(BIN)/python -m bench.owned_state
	$(BIN)/python -m bench.rules
	$(BIN)/python -m bench.layouts
	$(BIN)/python -m bench.limits

gpu: $(VENV)/installed-gpu
	$(BIN)/pytest -m gpu
	$(BIN)/python -m bench.gpu
	$(BIN)/python -m bench.muon --device cuda

clean:
	rm -rf $(VENV) build dist *.egg-info fastopt/*.so fastopt/*.pyd fastopt/include fastopt/lib

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(VENV)/installed-deepspeed: $(VENV)/installed-test
	$(BIN)/python -m pip install --quiet $(DEEPSPEED)
	touch $@

# Apart from the tests' packages, since FBGEMM needs an older torch.
$(PEERS)/ready: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --editable ".[bench]"
	$(PEERS)/bin/python -m pip install --quiet $(DEEPSPEED)
	touch $@
