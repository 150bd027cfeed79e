PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -c constraints.txt
SEAWEEDFS := $(CURDIR)/.venv/seaweedfs
LAYERS := analyses deployments flows storage tasks

.PHONY: install demo test test-slow lint bench docs constraints

install: .venv/installed

demo: .venv/installed
	$(BIN)/bidwright demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: .venv/installed-dev .venv/seaweedfs/bin/weed
	PATH="$(SEAWEEDFS)/bin:$$PATH" $(BIN)/pytest -m slow

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(ONLY)

docs: .venv/installed
	$(BIN)/python docs/reference.py > docs/reference.md

# mypy and import-linter cannot follow an editable install, so they read the package as a wheel lays it out.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@tree=$$(mktemp -d) && trap 'rm -r "$$tree"' EXIT && \
	cp -pR app "$$tree/bidwright" && cp -pR $(LAYERS) "$$tree/bidwright" && cp pyproject.toml "$$tree" && \
	cd "$$tree" && \
	"$(CURDIR)/$(BIN)/mypy" --cache-dir "$(CURDIR)/.mypy_cache" -p bidwright && \
	"$(CURDIR)/$(BIN)/lint-imports" --no-cache

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		pyproject.toml -o constraints.txt

.venv/seaweedfs/bin/weed: | $(BIN)/uv
	@command -v micromamba >/dev/null || { echo "Install micromamba: it fetches SeaweedFS for these tests."; exit 1; }
	micromamba create --quiet --yes --prefix "$(SEAWEEDFS)" --override-channels -c conda-forge 'seaweedfs=4.18'

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e '.[dev]'
	touch $@ .venv/installed
