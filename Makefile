PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[grpo-loss,slurm,dev]'
	touch $@

run: install
	$(BIN)/python launch.py workload=grpo_loss model=tiny measure=quick -m seq_len=128,256

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest
