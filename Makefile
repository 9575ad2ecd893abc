PYTHON ?= python3
BIN := .venv/bin
# One at a time, under make --jobs.
APT := flock Makefile $(if $(filter 0,$(shell id -u)),,sudo) apt-get -qq
TEST_ENV := OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/tests/startup"
PYTEST := $(TEST_ENV) $(BIN)/pytest --numprocesses 2 --dist worksteal
export CHROMIUM ?= $(firstword $(shell which chromium chromium-browser google-chrome) chromium)

.PHONY: install chromium run lint check test test-slurm

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[trl,grpo-loss,decoding,sequence-packing,slurm,dev]'
	@# On all cores, unlike pip. A few files are for newer Pythons, and fail.
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib bench rlsweep 2>/dev/null || true
	touch $@

run: install
	$(BIN)/python launch.py workload=grpo_loss model=tiny measure=quick -m seq_len=128,256
	$(BIN)/python -m bench.aggregate outputs --output outputs/report.html
	@echo "Open the report in a browser: outputs/report.html"

chromium:
	@command -v $(CHROMIUM) >/dev/null || { $(APT) update && $(APT) install --no-install-recommends chromium fonts-dejavu-core; }

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	$(PYTEST) -m 'not slow and not slurm'

test: lint chromium
	$(PYTEST)

# Debian's packages. The tests start daemons of their own, on loopback.
/usr/sbin/slurmctld:
	$(APT) update
	$(APT) install --no-install-recommends slurmctld slurmd slurm-client munge

test-slurm: install /usr/sbin/slurmctld
	$(BIN)/pytest -m slurm tests/slurm
