"""Policy gradients and their theory, exactly, on MDPs small enough to enumerate."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import toy, trained
from torch.distributions import Categorical

import reinforce
from extras import off_policy_pg


class Table(torch.nn.Module):
    """A softmax policy over 2 states and 2 actions."""

    def __init__(self, key):
        super().__init__()
        self.logits = torch.nn.Parameter(
            torch.randn(2, 2, generator=torch.Generator().manual_seed(key))
        )

    def normalize(self, state):
        return state

    def forward(self, state):
        return Categorical(logits=self.logits[state])


# Two steps from state 0. Action 1 may end the episode after the first.
REWARD = torch.tensor([[1.0, 3.0], [-2.0, 5.0]])
FIRST_STEP = {0: {0: 0.3, 1: 0.7}, 1: {0: 0.5, 1: 0.1, None: 0.4}}
PATHS = [
    (chance, [(0, a)] + ([] if s is None else [(s, b)]))
    for a, outcomes in FIRST_STEP.items()
    for s, chance in outcomes.items()
    for b in ([0] if s is None else [0, 1])
]


def probability(policy, path):
    chance, steps = path
    return chance * torch.stack([policy.logits.softmax(1)[step] for step in steps]).prod()


def exact_gradient(policy):
    j = sum(probability(policy, path) * sum(REWARD[step] for step in path[1]) for path in PATHS)
    return torch.autograd.grad(j, policy.logits)[0]


def as_batch(paths):
    state, action = torch.tensor([(steps * 2)[:2] for _, steps in paths]).permute(2, 1, 0)
    alive = torch.tensor([[True, len(steps) == 2] for _, steps in paths]).T
    return reinforce.Trajectories(state, action, alive, REWARD[state, action] * alive)


def expected_gradient(objective, policy, sampler):
    """The mean of an estimator over every batch of two trajectories."""
    total = sum(
        (probability(sampler, a) * probability(sampler, b)).item() * objective(as_batch([a, b]))
        for a, b in itertools.product(PATHS, repeat=2)
    )
    return torch.autograd.grad(total, policy.logits)[0]


@pytest.mark.parametrize("reward_to_go", [True, False])
@pytest.mark.parametrize("baseline", ["none", "mean", "optimal", "value"])
def test_reinforce_is_unbiased(baseline, reward_to_go):
    policy = Table(0)

    def objective(paths):
        G = reinforce.monte_carlo_returns(paths.reward, 1)
        G = G if reward_to_go else G[0].expand_as(G)
        weight = G - reinforce.baseline(baseline, policy, lambda s: 4.0 - 7 * s, paths, G)
        real = (x[paths.alive] for x in (paths.obs, paths.action, weight))
        return -reinforce.reinforce_loss(policy, *real, 2)[0]

    torch.testing.assert_close(expected_gradient(objective, policy, policy), exact_gradient(policy))


def test_the_baselines_have_their_stated_values():
    policy, paths = Table(0), as_batch([PATHS[0], PATHS[3], PATHS[-1]])
    returns = reinforce.monte_carlo_returns(paths.reward, 0.5)
    assert returns.tolist() == [[1.5, 3.5, 3], [1, 5, 0]]
    assert reinforce.mean_of_others(returns)[:, 0].tolist() == [3.25, 2.5]

    def second_moment(b):  # of the other two trajectories' gradients, which b* minimises
        terms = policy(paths.obs).log_prob(paths.action) * (returns - b) * paths.alive
        gradients = [
            torch.autograd.grad(terms[:, i].sum(), policy.logits, retain_graph=True) for i in (1, 2)
        ]
        return sum(g.square().sum() for (g,) in gradients)

    best = reinforce.optimal_baseline(policy, paths, returns)[0]
    assert second_moment(best) < min(second_moment(best - 0.02), second_moment(best + 0.02))


@pytest.mark.parametrize(
    ("reward_to_go", "expected"), [(True, [1.75, 1.5, 1]), (False, [1.75] * 3)]
)
def test_the_loop_weights_each_step_by_its_return(reward_to_go, expected, monkeypatch):
    weights, loss = [], reinforce.reinforce_loss
    monkeypatch.setattr(reinforce, "reinforce_loss", lambda *a: weights.append(a[3]) or loss(*a))
    settings = dict(baseline="none", gamma=0.5, num_envs=1, total_timesteps=3)
    trained(
        "reinforce", **toy("reinforce", "Steady", length=3), reward_to_go=reward_to_go, **settings
    )
    assert [weight.tolist() for weight in weights] == [expected]


@pytest.mark.parametrize("kind", ["trajectory", "per-decision", "first-order"])
def test_importance_weights_are_exact_but_for_the_first_order_ones(kind):
    policy, old = Table(0), Table(1)

    def objective(paths):
        log_prob = policy(paths.obs).log_prob(paths.action) * paths.alive
        log_ratio = (log_prob - old(paths.obs).log_prob(paths.action) * paths.alive).detach()
        weight = off_policy_pg.importance_weights(log_ratio, kind)
        reward = paths.reward - off_policy_pg.mean_of_others(paths.reward)
        return (log_prob * off_policy_pg.weighted_returns(reward, weight, kind, 1)).sum() / 2

    error = (expected_gradient(objective, policy, old) - exact_gradient(policy)).abs().max()
    assert error > 0.05 if kind == "first-order" else error < 1e-5


def test_the_effective_sample_size():
    assert off_policy_pg.effective_sample_size(torch.tensor([3.0, 3, 0, 0])) == 0.5


def random_mdp(key):
    """Transitions [S, A, S′], rewards [S, A], a start distribution and two policies [S, A]."""
    rng = np.random.default_rng(key)
    p, reward = rng.dirichlet(np.full(5, 0.2), (5, 3)), rng.normal(size=(5, 3))
    return p, reward, rng.dirichlet(np.ones(5)), *rng.dirichlet(np.ones(3), (2, 5))


def chain(p, pi):
    return np.einsum("sa,sat->st", pi, p)


@given(st.integers(0, 10**6), st.floats(0, 0.99))
def test_the_policy_improvement_identity(key, gamma):
    p, reward, start, old, new = random_mdp(key)
    v_old, v_new = (
        np.linalg.solve(np.eye(5) - gamma * chain(p, pi), (pi * reward).sum(1)) for pi in (old, new)
    )
    advantage = reward + gamma * p @ v_old - v_old[:, None]
    visits = start @ np.linalg.inv(np.eye(5) - gamma * chain(p, new))
    assert start @ (v_new - v_old) == pytest.approx(visits @ (new * advantage).sum(1), abs=1e-8)


@given(st.integers(0, 10**6), st.floats(0, 1))
def test_policies_within_epsilon_have_state_distributions_within_epsilon_t(key, mix):
    p, _, start, old, other = random_mdp(key)
    new = (1 - mix) * old + mix * other
    epsilon, a, b = np.abs(new - old).sum(1).max() / 2, start, start
    for t in range(1, 12):
        a, b = a @ chain(p, old), b @ chain(p, new)
        assert np.abs(a - b).sum() / 2 <= 1 - (1 - epsilon) ** t + 1e-12 <= epsilon * t + 2e-12
