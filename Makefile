PYTHON ?= python3
BIN := .venv/bin
DEMO := TPUCTL_HOME=.demo $(BIN)/tpuctl
unexport PYTHONDONTWRITEBYTECODE  # or each worker would compile every test and module anew

.PHONY: demo test test-fast test-kill test-kubernetes test-vllm bench lint docs constraints

demo: .venv/sandbox-installed
	@trap '$(DEMO) down --all --force' EXIT; trap 'exit 130' INT TERM; \
	$(DEMO) up recipes/qwen2-v6e.yaml --sandbox --on-failure delete && \
	echo '> What is the capital of France?' && \
	$(DEMO) chat -m 'What is the capital of France?' --temperature 0

test: .venv/dev-installed
	$(BIN)/pytest --numprocesses 5 --dist loadgroup --no-loadscope-reorder

test-fast: .venv/dev-installed
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'not slow and not vllm and not kubernetes and not campaign'

test-kill: .venv/dev-installed
	$(BIN)/pytest --numprocesses 4 -m campaign -q tests/kill tests/deployment/test_nothing_leaks.py tests/service tests/sizing

test-kubernetes: .venv/dev-installed
	CI=true $(BIN)/pytest -m kubernetes tests/gke

test-vllm: .venv/dev-installed
	$(BIN)/pytest -m vllm -s tests/real_vllm

bench: .venv/dev-installed
	$(BIN)/python -W ignore -m benchmarks

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/dev-installed
	$(BIN)/python -m tpuctl.recipe.reference > docs/recipe-fields.md

constraints: $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable '.[sandbox,dev]'
	(head -n 1 constraints.txt; $(BIN)/python -m pip freeze --exclude-editable) > .venv/constraints.txt
	mv .venv/constraints.txt constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tpuctl needs Python 3.11 or later")'
	$(PYTHON) -m venv .venv

.venv/sandbox-installed: EXTRAS := sandbox
.venv/dev-installed: EXTRAS := sandbox,dev
.venv/sandbox-installed .venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@touch $@
