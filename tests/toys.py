"""Small environments with known answers. `Toy-v0` takes the name of one as its `kind`."""

import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence, Tuple

STEPS = []  # an entry per step of any toy in this process


def f32(*values):
    return np.array(values, np.float32)


# Each observation space, and two observations that must be told apart.
OBSERVATIONS = {
    "plain": (Box(0, 1, [1]), f32(0), f32(1)),
    "far": (Box(0, 2000, [2]), f32(999, 1000.1), f32(1001, 1000.1)),
    "image": (Box(0, 255, [2, 2], np.uint8), np.zeros((2, 2), np.uint8), np.eye(2, dtype=np.uint8)),
    "discrete": (Discrete(3, start=5), 5, 7),
    "tuple": (Tuple([Discrete(2), Box(0, 1, [1])]), (0, f32(1)), (1, f32(1))),
    "dict": (
        Dict(b=Discrete(2), a=Box(-9, 9, [1], np.float64)),
        {"b": 1, "a": np.array([-3.0])},
        {"b": 1, "a": np.array([3.0])},
    ),
    "sequence": (Sequence(Discrete(2)), (0,), (1,)),
}

# Each action space, and the best action for either observation.
ACTIONS = {
    "discrete": (Discrete(2), 0, 1),
    "offset": (Discrete(3, start=-1), -1, 1),
    "box": (Box(-1, 1, [1]), f32(-0.5), f32(0.5)),
    "skewed": (Box(f32(2, -10), f32(3, -4)), f32(2.2, -5.2), f32(2.8, -8.8)),
    "matrix": (Box(0, 0.1, [2, 2], np.float64), np.full((2, 2), 0.02), 0.02 + 0.06 * np.eye(2)),
    "unbounded": (Box(-np.inf, np.inf, [1]), f32(-0.5), f32(0.5)),
    "multi": (MultiDiscrete([2, 2]), [0, 0], [1, 1]),
    "integers": (Box(0, 5, [1], np.int64), [0], [5]),
}


class Toy(gym.Env):
    def __init__(self, obs="plain", act="discrete"):
        self.observation_space, *self.cues = OBSERVATIONS[obs]
        self.action_space, *self.answers = ACTIONS[act]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, 0
        self.start()
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"illegal action {action!r}"
        STEPS.append(1)
        self.t += 1
        reward, term, trunc = self.outcome(action)
        return self.observe(), reward, term, trunc, {}

    def start(self):
        pass

    def observe(self):
        return self.cues[self.cue]


class Cue(Toy):
    """One step. It pays 1 for the cue's answer, and less the further off the action is."""

    def start(self):
        self.cue = self.np_random.integers(2)

    def outcome(self, action):
        error = action - self.answers[self.cue]
        if isinstance(self.action_space, Discrete):
            return float(error == 0), True, False
        width = np.nan_to_num(self.action_space.high - self.action_space.low, posinf=2)
        return 1 - np.abs(error / width).mean(), True, False


class StayOrQuit(Toy):
    """Staying pays 1 and hits the time limit; quitting pays 3, ends, and hits it too."""

    def outcome(self, action):
        quits = np.ravel(action)[0] > 0
        return (3.0 if quits else 1.0), quits, True


class Steady(Toy):
    """Pays 1 a step, and ends after `length` steps if that is given."""

    def __init__(self, length=None, **spaces):
        super().__init__(**spaces)
        self.length = length

    def outcome(self, action):
        return 1.0, self.t == self.length, False


class Walk(Toy):
    """A noisy walk of 5 steps, which can hand out the same array each time."""

    def __init__(self, reuse=False, **spaces):
        super().__init__(**spaces)
        self.observation_space, self.reuse, self.x = Box(-99, 99, [1]), reuse, f32(0)

    def start(self):
        self.x[0] = self.np_random.normal()

    def outcome(self, action):
        self.x += np.ravel(action)[0] - 0.3
        return -abs(self.x[0]), False, self.t == 5

    def observe(self):
        return self.x if self.reuse else self.x.copy()


class Faulty(Walk):
    """Goes wrong on its own step number `after`, unless the file `mended` exists."""

    def __init__(self, fault, after=1, mended="", **spaces):
        super().__init__(**spaces)
        self.fault, self.left = "" if mended and Path(mended).exists() else fault, after
        if fault == "constructor":
            len(5)

    def outcome(self, action):
        reward, term, trunc = super().outcome(action)
        self.left -= 1
        fault = self.fault if self.left == 0 else ""
        if fault == "bug":
            raise ZeroDivisionError("the user's own bug")
        if fault == "crash":
            os._exit(9)
        if fault == "observation":
            self.x[0] = np.nan
        return np.nan if fault == "reward" else reward, term, trunc


KINDS = {kind.__name__: kind for kind in (Cue, StayOrQuit, Steady, Walk, Faulty)}
for name in ("Toy-v0", "lab/Toy-v0"):
    gym.register(name, lambda kind, **options: KINDS[kind](**options))


def cue_expert(obs, act):
    """The expert of `Cue` for these spaces. It is given raw observations."""
    space, first, _ = OBSERVATIONS[obs]

    def expert(o):
        assert space.contains(o)
        same = (gym.spaces.flatten(space, o) == gym.spaces.flatten(space, first)).all()
        return ACTIONS[act][1 if same else 2]

    return expert


def leftward(obs):
    """An expert for `Walk` with either kind of action."""
    return int(obs[0] < 0)
