# Each target makes the virtual environment that it needs.
PYTHON ?= python3
PIP := -m pip install --quiet --disable-pip-version-check
PYTEST_FLAGS ?= -n 2

.PHONY: demo test test-full lint format clean

demo: .venv/.base
	.venv/bin/rolloutd demo

test: .venv/.test
	.venv/bin/pytest $(PYTEST_FLAGS) --ignore tests/full

# What needs outside servers, heavy libraries or a build of the package. It installs and starts them itself.
test-full: .venv-full/.ready
	.venv-full/bin/pytest $(PYTEST_FLAGS) tests/full

lint: .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

format: .venv/.lint
	.venv/bin/ruff check --fix-only .
	.venv/bin/ruff format .

clean:
	rm -rf .venv .venv-full .tools dist

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) -e .
	touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.base
	.venv/bin/python $(PIP) -e '.[$*]'
	touch $@

.venv-full/.ready: pyproject.toml tests/full/requirements.txt
	$(PYTHON) -m venv .venv-full
	.venv-full/bin/python $(PIP) -e '.[test]' -r tests/full/requirements.txt
	touch $@
