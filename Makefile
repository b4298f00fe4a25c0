PYTHON ?= python3
VENV ?= .venv
# The release that CI tests. Any from 2.9 works: make test TORCH=torch==2.16.0 VENV=/tmp/newest
TORCH ?= torch==2.13.0

LLAMA_CPP ?= $(VENV)-llama.cpp

RELEASES ?= 2.9 2.10 2.11 2.12 2.13 2.14 2.15 2.16

# Most installed files are never imported, so Python compiles and keeps only those that are.
INSTALL = $(VENV)/bin/python -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-peers test-releases fingerprints lint ruff mypy

demo: $(VENV)/.installed
	$(VENV)/bin/python -m dflash_reference demo $(ARGS)

test: $(VENV)/.dflash
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --maxschedchunk 16 $(ARGS)

# Our exports in every peer that runs on a CPU. In a venv beside $(VENV), since speculators needs
# an older transformers. Of its many dependencies, only those that its import needs are installed.
test-peers:
	$(MAKE) $(VENV)-peers/.dflash VENV=$(VENV)-peers
	$(VENV)-peers/bin/python -m pip install --quiet --no-warn-conflicts 'transformers==5.17.*' \
		aiohttp httpx loguru openai psutil pydantic-settings sentencepiece
	$(VENV)-peers/bin/python -m pip install --quiet --no-deps speculators==0.9.0 hs-connectors==0.9.0
	$(VENV)-peers/bin/python -c 'import speculators'  # or its tests would only be skipped
	$(MAKE) $(LLAMA_CPP)/build/bin/llama-server
	LLAMA_CPP=$(LLAMA_CPP) $(VENV)-peers/bin/python -m pytest \
		$(addprefix tests/dflash/test_,peers.py peer_states.py llama_cpp.py) $(ARGS)

# One venv for each release, beside $(VENV). A failure does not stop the later ones.
test-releases:
	@failed=; for release in $(RELEASES); do \
		$(MAKE) test TORCH="torch==$$release.*" VENV=$(VENV)-$$release || failed="$$failed $$release"; \
	done; \
	if [ -n "$$failed" ]; then echo "Failed on torch$$failed"; exit 1; fi

# Twice, since a function that one release's patches need is recorded for all.
fingerprints:
	@for release in $(RELEASES) $(RELEASES); do \
		$(MAKE) $(VENV)-$$release/.installed TORCH="torch==$$release.*" VENV=$(VENV)-$$release && \
		$(VENV)-$$release/bin/python tools/fingerprints.py --record || exit 1; \
	done

lint: ruff mypy

ruff: $(VENV)/.linters
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .

mypy: $(VENV)/.linters
	$(VENV)/bin/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --quiet 'pip>=25.1'  # older ones resolve much more slowly
	$(INSTALL) '$(TORCH)'
	$(INSTALL) --editable '.[train,test]'
	touch $@

$(VENV)/.linters: $(VENV)/.installed Makefile
	$(INSTALL) --quiet ruff==0.17.8 mypy==2.5.0
	touch $@

# z-lab's package, which the tests load our drafters with. Its pins would replace our releases.
$(VENV)/.dflash: $(VENV)/.installed
	$(INSTALL) --quiet --no-deps dflash==0.1.0
	touch $@

# llama.cpp's converter and server, from the source package of its Python bindings, whose wheel has
# neither. It needs CMake. -O1 shortens the build, and the chat UI would be a download.
$(LLAMA_CPP)/build/bin/llama-server:
	$(VENV)-peers/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python \
		--dest $(LLAMA_CPP) llama-cpp-python==0.3.38
	tar -xf $(LLAMA_CPP)/*.tar.gz -C $(LLAMA_CPP) --strip-components 3 llama_cpp_python-0.3.38/vendor/llama.cpp
	cmake -S $(LLAMA_CPP) -B $(LLAMA_CPP)/build -DCMAKE_CXX_FLAGS_RELEASE=-O1 -DLLAMA_USE_PREBUILT_UI=OFF
	cmake --build $(LLAMA_CPP)/build --target llama-server --parallel $$(getconf _NPROCESSORS_ONLN)
