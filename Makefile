PYTHON ?= python3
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

# For the benchmarks. imitation needs an older Gymnasium than the others do.
peers: $(VENV)/dev.stamp
	$(BIN)/python -m pip install -e ".[tasks,games]" gym-pusht "pymunk<7"
	$(PYTHON) -m venv .venv-peers/sb3
	.venv-peers/sb3/bin/pip install torch==2.13.0 stable-baselines3 sbx-rl "gymnasium[box2d,mujoco]" \
		ale-py opencv-python-headless
	$(PYTHON) -m venv .venv-peers/imitation
	.venv-peers/imitation/bin/pip install torch==2.13.0 imitation mujoco imageio

$(VENV)/scripts.stamp: requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

$(VENV)/dev.stamp: $(VENV)/scripts.stamp pyproject.toml
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
