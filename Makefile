PYTHON ?= python3
# The release that the tests are run with. The package itself accepts others: see pyproject.toml.
TORCH ?= torch==2.13.0
PROMPT ?= The history of the city begins
BIN := .venv/bin

.PHONY: demo test lint gpu-check

demo: .venv/core-installed
	@$(BIN)/acfg generate "$(PROMPT)" $(ARGS)

test: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 16 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Installs nothing, so that it works offline and with the torch that fits the GPU's driver.
gpu-check:
	PYTHONPATH=src $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)

.venv/core-installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(INSTALL_FLAGS) "$(TORCH)" --editable .
	touch $@

# uv installs the many development packages three times as fast. pip chooses torch's build, as it does for users.
.venv/dev-installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(INSTALL_FLAGS) "$(TORCH)" uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python "$(TORCH)" --editable ".[dev]"
	touch $@ .venv/core-installed
