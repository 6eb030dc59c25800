# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements/pins.txt
# A test that hangs ends the run. `faulthandler` needs no GIL, so it also shows a deadlock in torch's C++.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --max-worker-restart 0 \
	-o faulthandler_timeout=1200 -o faulthandler_exit_on_timeout=true

.PHONY: demo test test-quick sweep lint docs bench versions test-ops test-figures test-sizes fuzz test-gpu

demo: .venv/base
	$(BIN)/python docs/examples/demo.py

test: .venv/test
	$(PYTEST) $(ARGS)

# All that needs no launcher, no ranks and no download, less the slowest files.
QUICK = tests $(addprefix integration_tests/test_,plain.py accelerate.py lightning.py proof.py released.py shadow.py)
test-quick: .venv/test
	$(PYTEST) --ignore tests/shadow/test_cases.py -m "not gpu" $(QUICK) $(ARGS)

SWEEP_TESTS = $(wildcard integration_tests/test_sweep*.py) $(addprefix integration_tests/test_,choosers.py trl.py recommend_pretrained.py)
sweep: .venv/kernels
	SWEEP=1 $(BIN)/python -m pytest $(SWEEP_TESTS) $(ARGS)
	SWEEP=1 PYTHONPATH=$(CURDIR)/.venv/kernels-only $(BIN)/python -m pytest integration_tests/test_sweep_parity.py -k ligers

test-sizes: .venv/test
	REAL_SIZE=1 $(BIN)/python -m pytest integration_tests/test_sizes.py $(ARGS)
	$(BIN)/python -m integration_tests.cut_sweep

fuzz: .venv/test
	$(BIN)/python -m integration_tests.fuzz $(ARGS)

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/base
	$(BIN)/python -c 'from precision_hooks.rules import manual; print(manual())' > docs/rules.md
	$(BIN)/python -c 'from precision_hooks.guard.coverage import manual; print(manual())' > docs/coverage.md
	$(BIN)/python -c 'from precision_hooks.compat.patch_list import manual; print(manual())' > docs/patches.md

bench: .venv/test
	$(BIN)/python -m benchmarks $(ARGS)

versions:
	bash scripts/versions.sh $(ARGS)

test-ops: .venv/test
	$(BIN)/python -m integration_tests.op_sweep $(ARGS)

test-figures: .venv/test
	$(BIN)/python -m integration_tests.figure_sweep $(ARGS)

# This one installs nothing. It uses the torch that $(PYTHON) has, so it runs on a machine without a network.
GPU_TESTS = $(shell grep -lE 'mark\.(gpu|also_on_cuda)' integration_tests/test_*.py)
test-gpu:
	$(PYTHON) -m pytest --real-gpu -m gpu --continue-on-collection-errors $(GPU_TESTS) $(ARGS)
	$(PYTHON) -m benchmarks --device cuda later

.venv/base: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[lightning]'
	touch $@

.venv/test: .venv/base requirements/test.txt requirements/low-bit.txt
	$(INSTALL) --requirement requirements/test.txt --requirement requirements/low-bit.txt
	DS_BUILD_OPS=0 $(INSTALL) --no-build-isolation deepspeed
	touch $@

.venv/kernels: .venv/test requirements/kernels.txt
	$(INSTALL) --no-deps --target .venv/kernels-only --upgrade --requirement requirements/kernels.txt
	touch $@

.venv/lint: .venv/base requirements/lint.txt
	$(INSTALL) --requirement requirements/lint.txt
	touch $@
