"""Play a policy's episodes, with the environments and the loop of its own script."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from . import RunError
from .demos import Episode
from .policies import TablePolicy
from .scripts import script_of

ADVICE = "put max_episode_steps into --env-kwargs"


class Stage:
    """Open environments, on which a network plays in rounds of one episode each."""

    def __init__(self, policy: Any, args: Any, vector: Any, greedy: bool | None) -> None:
        self.policy, self.script, self.greedy = policy, script_of(args), greedy
        self.vector, self.args, self.played = vector, args, 0
        self.envs = self.watch()

    def watch(self) -> Any:
        self.script.set_up_torch(self.args)
        return self.script.Monitor(self.vector, self.args, whole=True)

    @property
    def is_cut(self) -> bool:
        """Whether the guard against endless episodes ended the latest round."""
        return bool(np.any(self.envs.running))

    def reseed(self, purpose: str) -> None:
        self.envs.reseed(purpose)

    def returns(self, count: int) -> np.ndarray:
        if hasattr(self.script, "goals_reached"):
            return self.script.goals_reached(self.policy, self.envs, count)
        return self.script.returns_of(self.policy, self.envs, self.greedy, count, "evaluation")

    def round(self) -> Iterator[tuple[Any, ...]]:
        """Yield (i, s, a, r, s′, term) for each step of each environment i, with flat states."""
        goals = {"first": self.played} if hasattr(self.policy, "goals") else {}
        self.played += self.vector.num_envs
        for obs, action, reward in self.script.play(
            self.policy.actor(self.greedy, **goals), self.envs
        ):
            for i in np.flatnonzero(self.envs.real).tolist():
                yield i, obs[i], action[i], reward[i], self.envs.obs[i], self.envs.term[i]

    def episodes(self, count: int, purpose: str) -> Iterator[Episode]:
        self.reseed(purpose)
        for left in range(count, 0, -self.vector.num_envs):
            steps: list[list[Any]] = [[] for _ in range(self.vector.num_envs)]
            for i, *step in self.round():
                steps[i].append(step)
            if self.is_cut:
                raise RunError(f"an episode ran {self.envs.guard:,} steps: {ADVICE}")
            for episode in steps[:left]:
                obs, action, reward, next_obs, term = zip(*episode)
                yield Episode(
                    np.array(obs), np.array(action), np.array(reward), term[-1], next_obs[-1]
                )


class TableStage(Stage):
    """The same for a table."""

    def watch(self) -> Any:
        self.greedy = self.policy.greedy if self.greedy is None else self.greedy
        return self.script.TableEnvs(self.vector, self.args)

    def reseed(self, purpose: str) -> None:
        self.envs.seed = self.script.seed_globals(self.args, purpose)

    def returns(self, count: int) -> np.ndarray:
        return self.script.table_returns(self.policy.q, self.envs, self.greedy, count, "evaluation")

    def round(self) -> Iterator[tuple[Any, ...]]:
        from gymnasium.spaces import flatten

        epsilon, space = 0 if self.greedy else self.args.epsilon, self.policy.space
        for i, s, a, r, next_s, term, _ in self.script.play_table(
            self.policy.q, self.envs, epsilon
        ):
            row, next_row = (np.array(flatten(space, obs), bool) for obs in (s, next_s))
            yield i, row, a, r, next_row, term


@contextmanager
def open_stage(policy: Any, args: Any, greedy: bool | None = None) -> Iterator[Stage]:
    """At most `args.eval_episodes` environments. By default the policy acts as its run did."""
    kind = TableStage if isinstance(policy, TablePolicy) else Stage
    with script_of(args).open_vector(args, None, waits=True, most=args.eval_episodes) as vector:
        yield kind(policy, args, vector, greedy)


def episodes_of(
    policy: Any, args: Any, greedy: bool | None = None, purpose: str = "evaluation"
) -> Iterator[Episode]:
    """`args.eval_episodes` whole episodes. Each purpose has its own start states."""
    with open_stage(policy, args, greedy) as stage:
        yield from stage.episodes(args.eval_episodes, purpose)
