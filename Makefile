PYTHON ?= python3
BIN = .venv/bin
PIP = $(BIN)/pip
READY = .venv/.installed

.PHONY: demo test docs lint pytest test-minimum install

demo: $(READY)
	$(BIN)/u3d demo

# Side by side, since mypy would leave a core idle.
test: $(READY)
	$(MAKE) --no-print-directory --jobs 2 pytest lint docs

docs: $(READY)
	$(BIN)/sphinx-build --quiet --fail-on-warning docs site

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# A worker for each of two cores. Where a test asks for more threads, the idle ones must not spin.
pytest: $(READY)
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The tests, on the lowest version of each dependency that pyproject.toml allows. It downloads several GB.
test-minimum:
	$(PYTHON) -m venv --clear .venv-minimum
	.venv-minimum/bin/pip install --quiet uv pytest pytest-xdist build graphviz hatchling rtree
	.venv-minimum/bin/uv pip install --quiet --python .venv-minimum --resolution lowest-direct --editable '.[colmap,opengl]'
	$(MAKE) --no-print-directory pytest BIN=.venv-minimum/bin READY=

install: $(READY)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(READY): pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
