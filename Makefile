PYTHON ?= python3
VENV ?= .venv
# The release that CI tests. Any from 2.11 works: make test TORCH=torch==2.16.0 VENV=/tmp/newest
TORCH ?= torch==2.13.0

RELEASES ?= 2.11 2.12 2.13 2.14 2.15 2.16

.PHONY: demo test test-releases lint

demo: $(VENV)/.installed
	$(VENV)/bin/python -m dflash_reference demo $(ARGS)

test: $(VENV)/.installed
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 $(ARGS)

# One venv for each release, beside $(VENV). A failure does not stop the later ones.
test-releases:
	@failed=; for release in $(RELEASES); do \
		$(MAKE) test TORCH="torch==$$release.*" VENV=$(VENV)-$$release || failed="$$failed $$release"; \
	done; \
	if [ -n "$$failed" ]; then echo "Failed on torch$$failed"; exit 1; fi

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
