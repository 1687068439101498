# Every target sets up what it needs: a virtualenv in .venv, and a Redis server.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-real test-upgrade test-versions check docs site bench bench-alone chaos ready postgres

demo: ready
	$(BIN)/duly demo

test: ready postgres
	$(BIN)/pytest -q -n 5 --dist worksteal

# The real Claude Code, OpenClaw, an MCP server and a small model, all on loopback. It needs npm.
test-real: ready .venv/real/installed
	$(BIN)/pytest -q tests/real $(ARGS)

# Builds workspaces with the last release, which it takes from git, and upgrades them.
test-upgrade: ready
	$(BIN)/pytest -q tests/upgrade $(ARGS)

# The tests, on each supported Python, with the newest and the oldest dependencies that are allowed.
test-versions: ready postgres
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv
	UV=$(BIN)/uv sh ops/test-versions.sh $(ARGS)

check: site
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q tests/typing
	$(BIN)/lint-imports
	$(BIN)/python ops/lint_lua.py

# Rewrites the reference. Any virtualenv will do, however old.
docs: $(if $(wildcard .venv/installed),,.venv/installed)
	$(BIN)/python ops/reference.py

site: .venv/installed
	$(BIN)/mkdocs build

bench: ready
	$(BIN)/python ops/bench/compare.py $(ARGS)

bench-alone: ready postgres
	for each in scenarios events api models pages history; do $(BIN)/python ops/bench/$$each.py; done

chaos: ready postgres
	$(BIN)/python ops/chaos/run.py --seed 1

postgres:
	@sh ops/install-postgres.sh

# Compiled first, or under PYTHONDONTWRITEBYTECODE each of thousands of processes would do it.
ready: .venv/installed
	@$(BIN)/python -m compileall -q src flows workers
	@sh ops/install-server.sh $(BIN)/python

.venv/real/installed: tests/real/install.sh
	sh $< $(PYTHON) $(@D)
	touch $@

.venv/installed: pyproject.toml constraints.txt tests/no-deps.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps -r tests/no-deps.txt
	touch $@
