# Each target sets up what it needs: a virtual environment, and any server that is missing.
PYTHON ?= python3
# Tests mostly wait, so there are more processes than cores.
JOBS ?= 4

BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
PYTEST := -m pytest -n $(JOBS) --dist loadfile
# Celery 5.5.0 itself needs kombu 5.5.2.
OLDEST := celery==5.5.0 kombu==5.5.2 redis==5.2.1

REQUIREMENTS_demo := -e . psutil
REQUIREMENTS_dev := -e '.[dev]'
REQUIREMENTS_bench := -e '.[test,bench]'

.PHONY: demo test test-all test-slow test-servers test-oldest lint chaos bench redis
.NOTPARALLEL:

demo: .venv/installed-demo redis
	@$(BIN)/python -m examples.periodic_refresh

test: .venv/installed-dev redis
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

# Everything that `make test` leaves out.
test-all: test-slow test-servers test-oldest

test-slow: .venv/installed-dev redis
	$(BIN)/python -m testbed rabbitmq redis-8 valkey
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

test-servers: .venv/installed-dev
	set -e; for name in redis-8 valkey; do \
		server=$$($(BIN)/python -m testbed $$name); \
		TESTBED_REDIS_SERVER="$$server" $(BIN)/python $(PYTEST) -m "shared_redis and not slow" $(ARGS); \
	done

test-oldest: .venv-oldest/installed redis
	.venv-oldest/bin/python $(PYTEST) -m "not slow" $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/installed-dev redis
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv/installed-bench redis
	$(BIN)/python -m benchmarks $(ARGS)

redis: .venv/installed-demo
	@server=$$($(BIN)/python -m testbed redis) && echo "Throwaway Redis servers will run $$server"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(PIP_INSTALL) $(REQUIREMENTS_$*)
	@touch $@

.venv-oldest/bin/pip: | .venv/installed-demo
	python=$$($(BIN)/python -m testbed python3.10) && "$$python" -m venv .venv-oldest

.venv-oldest/installed: pyproject.toml Makefile | .venv-oldest/bin/pip
	.venv-oldest/bin/python $(PIP_INSTALL) -e '.[test]' $(OLDEST)
	@touch $@
