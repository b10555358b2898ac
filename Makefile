PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/installed
TYPED_SOURCES := api/__init__.py core probes relevance reports trainer benchmarks

# Tiny models gain nothing from threads, so each core runs a separate worker.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Only the modules that are imported get compiled, once, which is faster than pip compiling all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-unit lint install

demo: $(INSTALLED)
	$(BIN)/probe lama --model distilbert/distilbert-base-uncased --data sample

test: $(INSTALLED)
	$(PYTEST)

test-unit: $(INSTALLED)
	$(PYTEST) -m "not slow and not network and not gpu"

# The top-level directories install as factlab.*, so mypy reads them through a package of links.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && cd "$$scratch" && mkdir factlab && \
	ln -s $(foreach path,$(TYPED_SOURCES),"$(CURDIR)/$(path)") factlab && \
	$(BIN)/mypy --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" -p factlab

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@
