"""Small environments with known answers. `Toy-v0` takes the name of one as its `kind`."""

import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

STEPS = []  # an entry per step of any toy in this process


def f32(*values):
    return np.array(values, np.float32)


class Mission(gym.Space):
    """Like MiniGrid's text, it cannot even say whether it flattens."""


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
    "tiny": (Box(0, 1, [1]), f32(0), f32(1e-7)),
    "clock": (Box(0, np.inf, [1], np.float64), np.array([1.7e9]), np.array([1.7e9 + 1])),
    "counter": (Box(0, 2**40, [1], np.int64), np.array([2**35]), np.array([2**35 + 1])),
    "picture": (
        Box(0, 255, [8, 8, 3], np.uint8),
        *np.split(np.tri(16, 8, -6, "B")[..., None].repeat(3, 2), 2),
    ),
    "text": (Mission(), "left", "right"),
    "sequence": (Sequence(Discrete(2)), (0,), (1,)),
}

# Each action space, and the best action for either observation.
ACTIONS = {
    "discrete": (Discrete(2), 0, 1),
    "offset": (Discrete(3, start=-1), -1, 1),
    "box": (Box(-1, 1, [1]), f32(-0.5), f32(0.5)),
    "skewed": (Box(f32(2, -10), f32(3, -4)), f32(2.1, -4.6), f32(2.9, -9.4)),
    "matrix": (Box(0, 0.1, [2, 2], np.float64), np.full((2, 2), 0.01), 0.01 + 0.08 * np.eye(2)),
    "unbounded": (Box(-np.inf, np.inf, [1]), f32(-0.5), f32(0.5)),
    "int32": (Discrete(2, dtype=np.int32), 0, 1),
    "multi": (MultiDiscrete([2, 3], start=[0, -1]), np.array([0, 1]), np.array([1, -1])),
    "binary": (MultiBinary(2), np.array([0, 1]), np.array([1, 0])),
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
        if not isinstance(self.action_space, Box):
            return float(np.all(error == 0)), True, False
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


class Seat(Steady):
    """A simulator with a licence for so many at once."""

    taken = 0

    def __init__(self, seats, **spaces):
        super().__init__(length=3, **spaces)
        assert Seat.taken < seats, "every seat is taken"
        Seat.taken += 1

    def close(self):
        Seat.taken -= 1


class Dice(Cue):
    """It draws from the global generators, even when it is made, and takes only small seeds."""

    def __init__(self, **spaces):
        super().__init__(**spaces)
        self.bonus = np.random.normal()

    def reset(self, *, seed=None, options=None):
        assert seed is None or 0 <= seed < 2**31
        return super().reset(seed=seed)

    def start(self):
        self.cue = random.randrange(2)

    def outcome(self, action):
        return super().outcome(action)[0] + self.bonus + np.random.normal(), True, False


class Paid(Cue):
    """Five cues and then a time limit. The reward is in any unit, and may be an array."""

    def __init__(self, scale=1.0, shift=0.0, shape=(), sleep=0, **spaces):
        super().__init__(**spaces)
        self.scale, self.shift, self.shape, self.sleep = scale, shift, shape, sleep

    def outcome(self, action):
        reward = self.scale * float(super().outcome(action)[0]) + self.shift
        self.start()
        if self.sleep:
            time.sleep(self.sleep)
        return np.full(self.shape, reward), False, self.t == 5


class Late(Paid):
    """It pays nothing for its first 40 steps."""

    age = 0

    def outcome(self, action):
        reward, *ending = super().outcome(action)
        self.age += 1
        return reward * (self.age > 40), *ending


class Corridor(Toy):
    """Three cells look alike, and the second swaps left and right. No greedy policy gets out."""

    def start(self):
        self.x = 0

    def outcome(self, action):
        self.x = max(0, self.x + (1 if action else -1) * (-1 if self.x == 1 else 1))
        return -1.0, self.x == 3, self.t == 60


class Rare(Toy):
    """Only the first of 300 observations says anything: a 1, 2 or 3, which names the action."""

    def __init__(self, act):
        self.observation_space, self.action_space = Box(0, 3, [1]), Discrete(4)

    def start(self):
        self.cue = self.np_random.integers(1, 4)

    def outcome(self, action):
        return float(self.t == 1 and action == self.cue), self.t == 300, False

    def observe(self):
        return f32(0 if self.t else self.cue)


class Jobs(Toy):
    """One of three jobs is forbidden, and the next one pays. The last state allows nothing."""

    def __init__(self, act="discrete", method=False):
        self.observation_space = Discrete(3)
        self.action_space = Discrete(3) if act == "discrete" else MultiDiscrete([3, 2])
        if method:
            self.action_masks = self.mask

    def mask(self):
        allowed = np.r_[np.arange(3) != self.cue, True, True] & (self.t < 4)
        return allowed[: gym.spaces.flatdim(self.action_space)]

    def info(self):
        return {} if hasattr(self, "action_masks") else {"action_mask": self.mask().astype("b")}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()

    def start(self):
        self.cue = self.np_random.integers(3)

    def outcome(self, action):
        job, *machine = np.ravel(action)
        assert job != self.cue, "that job is forbidden"
        reward = float(job == (self.cue + 1) % 3 and machine in ([], [self.cue % 2]))
        self.start()
        return reward, self.t == 4, False

    def observe(self):
        return self.cue


class Grain(Toy):
    """Random noise whose grain runs either up or across. No single pixel tells which."""

    def __init__(self, act):
        self.observation_space, self.action_space = Box(0, 1, [16, 16], bool), Discrete(2)

    def start(self):
        self.cue, shift = self.np_random.integers(2), self.np_random.integers(3)
        upright = (self.np_random.random((6, 16)) < 0.5).repeat(3, axis=0)[shift : shift + 16]
        self.picture = upright if self.cue else upright.T

    def outcome(self, action):
        return float(action == self.cue), True, False

    def observe(self):
        return self.picture


KINDS = {name: kind for name, kind in dict(vars()).items() if isinstance(kind, type)}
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


def name_it(obs):
    return int(obs[0])


def upright(picture):
    return int((picture[1:] == picture[:-1]).sum() > (picture[:, 1:] == picture[:, :-1]).sum())


def upright_row(row):
    return upright(row.reshape(16, 16))


def next_job(obs):
    job, multi = (obs["observation"] + 1) % 3, len(obs["action_mask"]) > 3
    return [job, obs["observation"] % 2] if multi else job


def doubled(env):
    """A wrapper that is a function."""
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


class Tripled(gym.RewardWrapper):
    def reward(self, reward):
        return 3 * reward


def leftward(obs):
    """An expert for `Walk` with either kind of action."""
    return int(np.ravel(obs)[0] < 0)
