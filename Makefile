VENV ?= .venv
BIN := $(VENV)/bin
UV ?= $(or $(shell command -v uv),.venv-uv/bin/uv)
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo lint pytest quick test

demo: $(VENV)/product
	$(BIN)/bach-jax train --config demo --workdir runs/demo

lint: $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

quick: lint
	$(PYTEST) -m 'not slow'

pytest: $(VENV)/tools
	$(PYTEST)

# mypy uses one core for minutes, so it runs beside the tests.
test: $(VENV)/tools
	$(MAKE) --jobs 2 lint pytest

# Any Python can install uv. Inside the checkout, pyenv would require the one in .python-version.
.venv-uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/pip install --quiet --disable-pip-version-check uv

# uv finds the interpreter that .python-version names, or downloads it.
$(VENV)/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed $(VENV)

$(VENV)/product: pyproject.toml $(VENV)/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --editable .
	touch $@

$(VENV)/tools: pyproject.toml $(VENV)/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@
