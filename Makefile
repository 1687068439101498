# Every target sets up what it needs: a virtualenv in .venv, and a Redis server.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check bench chaos server

demo: server
	$(BIN)/duly demo

test: server
	$(BIN)/pytest -q -n 3

check: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: server
	$(BIN)/python ops/bench/compare.py

chaos: server
	$(BIN)/python ops/chaos/run.py --seed 1

server: .venv/installed
	@sh ops/install-server.sh $(BIN)/python

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@
