PYTHON ?= python3
IMITATION_PYTHON ?= python3.13
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: train test lint peers

train: $(VENV)/scripts.stamp
	$(BIN)/python ppo.py

test: $(VENV)/dev.stamp
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# For the benchmarks. pygame has no build for Python 3.14. gym-pusht runs on Gymnasium's pygame-ce
# instead, but imitation needs it through an old Gymnasium, and so gets an older Python.
peers: $(VENV)/dev.stamp
	$(BIN)/python -m pip install -e ".[tasks,games]" "pymunk<7" shapely
	$(BIN)/python -m pip install --no-deps gym-pusht
	$(PYTHON) -m venv .venv-peers/sb3
	.venv-peers/sb3/bin/pip install stable-baselines3 sbx-rl "gymnasium[mujoco]" ale-py \
		opencv-python-headless
	$(IMITATION_PYTHON) -m venv .venv-peers/imitation
	.venv-peers/imitation/bin/pip install imitation mujoco imageio

$(VENV)/scripts.stamp: requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

$(VENV)/dev.stamp: $(VENV)/scripts.stamp pyproject.toml
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
