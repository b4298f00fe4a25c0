PYTHON ?= python3
VENV ?= .venv
# The release that CI tests. Any from 2.11 works: make test TORCH=torch==2.16.0 VENV=/tmp/newest
TORCH ?= torch==2.13.0

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(VENV)/bin/python -m dflash_reference demo $(ARGS)

test: $(VENV)/.installed
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/.installed
	$(VENV)/bin/python -m pip install --quiet ruff==0.17.8 mypy==2.5.0
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install '$(TORCH)'
	$(VENV)/bin/python -m pip install --editable '.[train,test]'
	touch $@
