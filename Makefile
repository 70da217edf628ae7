PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n 2

.PHONY: demo test test-slow lint

demo: $(VENV)/.has-plot
	$(BIN)/python -m jaxdist.demo $(ARGS)

test: $(VENV)/.has-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.has-dev
	tests/sandbox $(PYTEST) --dist loadfile -m slow

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# One stamp an extra, so that each target installs only what it needs.
$(VENV)/.has-%: pyproject.toml setup.py jaxdist/host/kernel.cc | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[$*]"
	touch $@
