PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup bubblewrap demo test test-docker test-install lint bench

setup: bubblewrap .venv/installed

bubblewrap:
	@[ "$$(uname)" = Linux ] || { echo "Local sandboxes need Linux: use a Linux VM or WSL 2." >&2; exit 1; }
	@command -v bwrap >/dev/null || scripts/system-install.sh bubblewrap

.venv/installed: pyproject.toml constraints.txt
	@scripts/make-venv.sh $(PYTHON)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: setup
	$(BIN)/sandgym train demo

test: setup
	$(BIN)/pytest

test-docker: setup
	scripts/docker-lab.sh $(BIN)/pytest -m docker

test-install: setup
	$(BIN)/pytest -m install

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python benchmarks/episode.py
	scripts/docker-lab.sh $(BIN)/python benchmarks/containers.py
