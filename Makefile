PYTHON ?= python$(shell cat .python-version)
OLDEST_PYTHON ?= python3.12
BIN = .venv/bin
PIP_INSTALL = $(BIN)/python -m pip install --quiet --constraint locks/latest.txt
PYTEST = OMP_NUM_THREADS=1 OPENMM_CPU_THREADS=1 $(1)/python -m pytest -q -n 2 --dist loadfile
COMPILE_LOCK = uv pip compile --quiet --upgrade --no-annotate --no-header setup.cfg
OLDEST_TESTS = tests/test_ops_compatibility.py tests/test_package.py tests/cli/test_demo.py \
	tests/io/ops/test_reading.py tests/io/tables tests/models/committor/test_model_files.py

.PHONY: demo test test-oldest lint docs lock

demo: .venv/installed
	$(BIN)/committor-xai demo --out demo

test: .venv/installed-for-development
	$(call PYTEST,$(BIN))

test-oldest: .venv-oldest/installed
	$(call PYTEST,.venv-oldest/bin) $(OLDEST_TESTS)

lint: .venv/installed-for-development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-for-development
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

lock:
	$(COMPILE_LOCK) --python-version $(shell cat .python-version) --extra test --extra docs > locks/latest.txt
	$(BIN)/python -m pip freeze | grep ^openpathsampling >> locks/latest.txt
	$(COMPILE_LOCK) --python-version 3.12 --resolution lowest-direct > locks/oldest.txt

.venv/pyvenv.cfg: .python-version
	@command -v $(PYTHON) >/dev/null || { echo "Install $(PYTHON), or set PYTHON to its path."; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/installed: setup.cfg locks/latest.txt .venv/pyvenv.cfg
	$(PIP_INSTALL) --editable .
	$(PIP_INSTALL) --no-deps openpathsampling
	touch $@

.venv/installed-for-development: .venv/installed
	$(PIP_INSTALL) --no-warn-conflicts --editable ".[test,docs]"
	$(PIP_INSTALL) --no-deps openpathsampling-cli
	touch $@

.venv-oldest/installed: setup.cfg locks/oldest.txt
	$(OLDEST_PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint locks/oldest.txt \
		--editable . openpathsampling-cli pytest pytest-xdist
	touch $@
