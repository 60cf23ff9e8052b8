"""Toy tasks. Any script can train on one: `--env-id experiments.tasks:Tightrope-v0`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

type Step = tuple[Any, float, bool, bool, dict]


class Toy(gym.Env):
    """A subclass says how an episode begins, and `step` goes on from there."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        return self.begin(), {}

    def begin(self) -> Any:
        raise NotImplementedError


class Tightrope(Toy):
    """On the rope (0) walk on (0); once fallen (1) climb back (1). Any other action costs 1.

    On the rope, the action becomes the wrong one with probability `slip`, and the walker falls.
    """

    observation_space, action_space = Discrete(2), Discrete(2)

    def __init__(self, slip: float = 0.005) -> None:
        self.slip = slip

    def begin(self) -> int:
        self.fallen = False
        return 0

    def step(self, action: int) -> Step:
        slipped = not self.fallen and self.np_random.random() < self.slip
        self.fallen = bool(slipped or action != self.fallen)
        return int(self.fallen), -float(self.fallen), False, False, {}


class Tree(Toy):
    """Walk up a field in strides of 0.4. Getting across pays 1, and hitting the tree costs 1."""

    observation_space, action_space = Box(-4, 4, [2]), Box(-1, 1, [2])
    center, radius = (0.0, 1.2), 0.2

    def begin(self) -> np.ndarray:
        self.position = np.array([self.np_random.uniform(-0.05, 0.05), 0])
        return self.position.astype(np.float32)

    def step(self, action: np.ndarray) -> Step:
        path = self.position + np.linspace(0, 0.4, 9)[:, None] * action
        inside = np.linalg.norm(path - self.center, axis=1) < self.radius
        self.position = path[inside.argmax() if inside.any() else -1]
        reward = -1.0 if inside.any() else float(self.position[1] > 2.2)
        return self.position.astype(np.float32), reward, reward != 0, False, {}


class BrakeLight(Toy):
    """The car ahead may flash its brake light. `delay` steps later, braking (1) is right if it did.

    An observation is (the light, whether the moment has come). The right choice then pays 1.
    """

    observation_space, action_space = Box(0, 1, [2]), Discrete(2)

    def __init__(self, delay: int = 4) -> None:
        self.delay = delay

    def begin(self) -> np.ndarray:
        self.flashed, self.left = self.np_random.integers(2), self.delay
        return np.array([self.flashed, self.left == 0], np.float32)

    def step(self, action: int) -> Step:
        self.left -= 1
        reward = float(self.left < 0 and action == self.flashed)
        return np.array([0, self.left == 0], np.float32), reward, self.left < 0, False, {}


class Coins(Toy):
    """Call tails (0) or heads (1), `horizon` times. A step pays 1, or 2 for heads after heads.

    An observation is (the steps left, the last call).
    """

    observation_space, action_space = Box(0, np.inf, [2]), Discrete(2)

    def __init__(self, horizon: int = 4) -> None:
        self.horizon = horizon

    def begin(self) -> np.ndarray:
        self.left, self.last = self.horizon, 0
        return np.array([self.left, 0], np.float32)

    def step(self, action: int) -> Step:
        reward, self.left, self.last = 1.0 + self.last * int(action), self.left - 1, int(action)
        return np.array([self.left, self.last], np.float32), reward, self.left == 0, False, {}


class RandomWalk(Toy):
    """A row of states, entered in the middle. Leaving it pays −1 on the left and 1 on the right."""

    action_space = Discrete(2)

    def __init__(self, states: int = 19) -> None:
        self.observation_space = Discrete(states + 2)
        self.initial_state_distrib = np.eye(states + 2)[(states + 1) // 2]

        def arrive(s: int) -> list[tuple[float, int, float, bool]]:
            reward = float(s > states) - float(s < 1)
            return [(1.0, min(max(s, 0), states + 1), reward, reward != 0)]

        self.P = {s: {0: arrive(s - 1), 1: arrive(s + 1)} for s in range(states + 2)}

    def begin(self) -> int:
        self.state = int(self.initial_state_distrib.argmax())
        return self.state

    def step(self, action: int) -> Step:
        ((_, self.state, reward, term),) = self.P[self.state][action]
        return self.state, reward, term, False, {}


gym.register("Tightrope-v0", f"{__name__}:Tightrope", max_episode_steps=256)
gym.register("Tree-v0", f"{__name__}:Tree", max_episode_steps=9)
gym.register("BrakeLight-v0", f"{__name__}:BrakeLight")
gym.register("Coins-v0", f"{__name__}:Coins")
gym.register("RandomWalk-v0", f"{__name__}:RandomWalk", max_episode_steps=1000)
