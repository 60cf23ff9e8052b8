"""The mathematics of the actor-critic and value scripts, against independent answers."""

import copy
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from support import toy, trained, vector
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution

import a2c_gae
import dqn
import ppo
import sac

fractions = st.floats(0, 1)
seeds = st.integers(0, 10**6)


def random_batch(key, steps=7, copies=3):
    """Transitions with random endings of both kinds, and a V(s) and V(s′) that agree."""
    torch.manual_seed(key)
    reward, value, next_value = torch.randn(3, steps, copies, dtype=torch.float64)
    term, trunc = torch.rand(2, steps, copies) < 0.2
    next_value[:-1] = torch.where((term | trunc)[:-1], next_value[:-1], value[1:])
    return ppo.Batch(None, None, reward, term, trunc, None), value, next_value


def window(batch, t, i, n):
    """The steps from t on, up to n of them, that stay within the episode and the batch."""
    steps = [t]
    while (
        len(steps) < n
        and steps[-1] + 1 < len(batch.reward)
        and not (batch.term | batch.trunc)[steps[-1], i]
    ):
        steps.append(steps[-1] + 1)
    return steps


def n_step_sum(batch, next_value, t, i, n, gamma):
    steps = window(batch, t, i, n)
    tail = 0 if batch.term[steps[-1], i] else gamma ** len(steps) * next_value[steps[-1], i]
    return float(sum(gamma**k * batch.reward[u, i] for k, u in enumerate(steps)) + tail)


@given(seeds, fractions, fractions)
def test_gae_is_the_double_sum_and_the_average_of_n_step_estimates(key, gamma, lam):
    batch, value, next_value = random_batch(key)
    advantage = ppo.gae(batch, value, next_value, gamma, lam)
    for t, i in np.ndindex(value.shape):
        deltas = [
            n_step_sum(batch, next_value, u, i, 1, gamma) - value[u, i].item()
            for u in window(batch, t, i, 99)
        ]
        assert advantage[t, i].item() == pytest.approx(
            sum((gamma * lam) ** k * d for k, d in enumerate(deltas)), abs=1e-5
        )
    estimates = [a2c_gae.n_step(batch, value, next_value, gamma, n) for n in range(1, 9)]
    average = sum((1 - lam) * lam**k * a for k, a in enumerate(estimates)) + lam**8 * estimates[-1]
    torch.testing.assert_close(advantage, average, atol=1e-5, rtol=0)


@given(seeds, fractions, st.integers(1, 9))
def test_n_step_advantages_are_the_plain_sum(key, gamma, n):
    batch, value, next_value = random_batch(key)
    returns = a2c_gae.n_step(batch, value, next_value, gamma, n) + value
    for t, i in np.ndindex(value.shape):
        assert returns[t, i].item() == pytest.approx(
            n_step_sum(batch, next_value, t, i, n, gamma), abs=1e-5
        )


@given(seeds, fractions, st.integers(1, 9), st.integers(1, 40))
def test_replayed_n_step_targets_are_the_plain_sum_even_after_the_ring_wraps(key, gamma, n, size):
    batch, _, next_value = random_batch(key, steps=11)
    real = torch.ones(11, 3, dtype=bool)
    for t in range(10):  # The step after an ending only resets.
        real[t + 1] = ~(real[t] & (batch.term | batch.trunc)[t])
    args = dqn.Args(num_envs=3, buffer_size=size, n_step=n, gamma=gamma, batch_size=600)
    # An observation is its own (t, environment), and the value of being there.
    value = torch.cat([torch.zeros(1, 3), next_value]).numpy()
    obs = np.array([[[t, i, value[t, i]] for i in range(3)] for t in range(12)])
    envs = SimpleNamespace(num_envs=3, single_action_space=gym.spaces.Discrete(3), obs=obs[0])
    envs.single_observation_space = gym.spaces.Box(-np.inf, np.inf, [3], np.float64)
    buffer = dqn.ReplayBuffer(args, envs)
    for t in range(11):
        buffer.add(obs[t], range(3), batch.reward[t], obs[t + 1], batch.term[t], real[t])
    kept = [(t, i) for t in range(11)[-max(size // 3, 1) :] for i in range(3) if real[t, i]]
    assume(kept)
    s, action, reward, next_s, term, steps = dqn.sample_n_steps(buffer, args)
    y = reward + gamma**steps * (1 - term) * next_s[:, 2]
    targets = dict(zip(map(tuple, s[:, :2].tolist()), y.tolist()))
    expected = {(t, i): n_step_sum(batch, next_value, t, i, n, gamma) for t, i in kept}
    assert targets == pytest.approx(expected, abs=1e-4) and action.equal(s[:, 1].long())


def test_double_q_picks_with_one_network_and_values_with_the_other():
    q, q_bar = (lambda _: torch.tensor([[1.0, 0.0]])), (lambda _: torch.tensor([[2.0, 5.0]]))
    assert dqn.next_value(q, q_bar, None, double_q=True) == 2
    assert dqn.next_value(q, q_bar, None, double_q=False) == 5


@pytest.mark.parametrize(
    ("kind", "error", "slope"), [("huber", 0.5, 0.5), ("huber", -4, -1), ("squared", -4, -4)]
)
def test_huber_clips_the_td_error(kind, error, slope):
    value = torch.zeros(1, requires_grad=True)

    def q(_):
        return 8 * value[None]

    q.units, batch = SimpleNamespace(unit=8), SimpleNamespace(obs=None, action=torch.tensor([0]))
    dqn.td_loss(q, batch, torch.tensor([8.0 * error]), kind)[0].backward()
    assert -value.grad == slope


@pytest.mark.parametrize(
    ("ratio", "advantage", "flows"),
    [
        (0.5, 2, True),
        (1.1, 2, True),
        (1.5, 2, False),
        (0.5, -2, False),
        (0.9, -2, True),
        (1.5, -2, True),
    ],
)
def test_the_clipped_gradient_in_each_region_of_the_ratio(ratio, advantage, flows):
    log_ratio = torch.tensor([ratio]).log().requires_grad_()
    ppo.clipped_objective(log_ratio, torch.tensor([advantage]), 0.2).backward()
    assert log_ratio.grad.item() == pytest.approx(ratio * advantage if flows else 0)


def test_the_penalty_is_the_kl_from_the_old_policy_to_the_new():
    old, new = (
        Categorical(torch.tensor([0.1, 0.2, 0.7])),
        Categorical(torch.tensor([0.5, 0.3, 0.2])),
    )
    action = torch.tensor([0, 1, 1] + [2] * 7)  # exactly the old policy's frequencies
    log_ratio = new.log_prob(action) - old.log_prob(action)
    exact = new.probs @ torch.arange(3.0) - 4 * torch.distributions.kl_divergence(old, new)
    assert ppo.penalized_objective(log_ratio, action.float(), 4) == pytest.approx(exact.item())


@pytest.mark.parametrize("budget", [0.002, 0.02])
def test_the_dual_step_holds_the_kl_near_its_budget(budget):
    settings = dict(
        objective="kl", kl_budget=budget, kl_step=0.5 / budget, num_steps=32, learning_rate=0.003
    )
    _, rows, _ = trained("ppo", env_id="Pendulum-v1", total_timesteps=20_000, **settings)
    assert budget / 2 < np.mean([row["kl"] for row in rows[20:50]]) < budget * 2


@pytest.mark.parametrize("name", ["ppo", "a2c_gae"])
def test_the_entropy_bonus_keeps_the_policy_random(name):
    settings = dict(**toy(name, "Cue"), num_steps=8, total_timesteps=3000, learning_rate=0.01)
    none, much = (trained(name, ent_coef=c, **settings)[1][-1]["entropy"] for c in (0, 5))
    assert none < 0.2 and much > 0.6


def test_explained_variance():
    target = torch.tensor([1.0, 2.0, 6.0])
    assert [ppo.explained_variance(k * target + 7, target) for k in (1, 0.5, 0)] == pytest.approx(
        [1, 0.75, 0]
    )


@given(seeds)
def test_the_tanh_log_probability_is_that_of_torchs_transformed_distribution(key):
    torch.manual_seed(key)
    mean, log_std = torch.randn(2, 5, 3, dtype=torch.float64) / 2
    u = Normal(mean, log_std.exp() / 2).sample()
    action, log_prob = (
        u.tanh(),
        sac.squashed_log_prob(u, (u - mean) / (log_std.exp() / 2), log_std.exp() / 2),
    )
    reference = TransformedDistribution(Normal(mean, log_std.exp() / 2), TanhTransform())
    torch.testing.assert_close(log_prob, reference.log_prob(action).sum(-1))
    assert sac.squashed_log_prob(u.float() + 100, mean.float(), log_std.exp()).isfinite().all()


def test_the_two_estimators_of_the_actors_gradient_agree():
    torch.manual_seed(0)
    theta = torch.tensor([0.3, -0.5], requires_grad=True)

    def policy(s):
        return theta[0] + s, theta[1].exp() + s

    def critics(s, a):
        return torch.stack([-((a - 0.7) ** 2).sum(-1), 9 + a.sum(-1)])  # the first is the smaller

    u = theta[0] + theta[1].exp() * Normal(0, 1).icdf((torch.arange(20_000) + 0.5) / 20_000)
    entropy = theta[1] + (1 - u.tanh() ** 2).log().mean()
    (exact,) = torch.autograd.grad(-((u.tanh() - 0.7) ** 2).mean() + 0.2 * entropy, theta)
    for estimator in (sac.soft_value, sac.log_derivative):
        objective, _ = estimator(policy, critics, torch.zeros(200_000, 1), 0.2)
        torch.testing.assert_close(
            torch.autograd.grad(objective.mean(), theta)[0], exact, atol=0.01, rtol=0
        )


def test_the_tuned_temperature_brings_the_entropy_to_its_goal():
    settings = dict(
        **toy("sac", "Cue", act="skewed"), hidden=(16,), learning_starts=100, batch_size=64
    )
    rows = trained("sac", total_timesteps=3000, train_frequency=2, **settings)[1]
    assert np.mean([row["entropy"] for row in rows[-4:]]) == pytest.approx(-2, abs=0.3)


def test_an_untuned_temperature_is_its_flag_times_the_unit():
    task = toy("sac", "Paid", scale=0, shift=-50)  # A reward that never varies is its own unit.
    assert trained("sac", **task, total_timesteps=600, autotune=False)[1][-1][
        "alpha"
    ] == pytest.approx(10)


@pytest.mark.parametrize(("entropy", "slope"), [(-3.0, -2), (0.5, 1.5)])
def test_the_temperatures_gradient_is_the_duals(entropy, slope):
    log_alpha = torch.tensor(0.5).log().requires_grad_()
    sac.temperature_loss(log_alpha, torch.tensor(entropy), goal=-1).backward()
    assert log_alpha.grad == pytest.approx(slope)


@given(seeds, st.sampled_from([None, 0.1]))
def test_our_adam_takes_the_steps_of_torchs(key, max_norm):
    torch.manual_seed(key)
    ours, x = torch.nn.Linear(3, 2), torch.randn(5, 3)
    theirs = copy.deepcopy(ours)
    optimizer = ppo.Adam(ours, eps=1e-5, max_norm=max_norm)
    reference = torch.optim.Adam(theirs.parameters(), eps=1e-5)
    for step in range(4):
        optimizer.anneal(0.1, step / 4)
        optimizer.descend(lambda net: net(x).square().mean(), ours)
        reference.param_groups[0]["lr"] = 0.1 * (1 - step / 4)
        reference.zero_grad()
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or np.inf)
        reference.step()
    torch.testing.assert_close(vector(ours), vector(theirs))


def test_sac_stripped_of_its_additions_is_the_five_step_actor_critic(monkeypatch):
    """Each loss that `train` descends equals the board's, written out with the same noise."""
    made, batches, noises, checked = {}, [], [], []

    def spy(owner, name, keep):
        original = getattr(owner, name)

        def wrapper(*args):
            result = original(*args)
            keep(args, result)
            return result

        monkeypatch.setattr(owner, name, wrapper)

    spy(sac.Critics, "__init__", lambda args, _: made.update(q=args[0]))
    spy(sac.SquashedPolicy, "__init__", lambda args, _: made.update(policy=args[0]))
    spy(sac.ReplayBuffer, "draw", lambda args, i: batches.append((args[0], i)))
    spy(torch, "randn_like", lambda _, noise: noises.append(noise))
    step = sac.Adam.step

    def check(optimizer, grads):
        q, policy, (buffer, i) = made["q"], made["policy"], batches[-1]
        obs, a, r, term = (
            torch.tensor(x[i % buffer.size])
            for x in (*buffer.obs, buffer.action, buffer.reward, buffer.term)
        )
        next_obs, unit = (
            torch.tensor(buffer.observations((i + buffer.stride) % buffer.size)),
            q.units.unit,
        )
        fitting = len(checked) % 2 == 0
        with torch.enable_grad():
            s = policy.normalize(next_obs if fitting else obs)
            mean, std = policy(s)
            fresh = q(s, (mean + std * noises[-1]).tanh())[0]
            y = r + 0.9 * (1 - term.float()) * fresh.detach()  # Q itself: no target network lags.
            error = (q(policy.normalize(obs), a)[0] - y) / unit
            board = (error**2).mean() if fitting else -fresh.mean() / unit
        moved, still = (q, policy) if fitting else (policy, q)
        expected, before = torch.autograd.grad(board, list(moved.parameters())), vector(still)
        step(optimizer, grads)
        torch.testing.assert_close(grads, list(expected))
        checked.append(vector(still).equal(before))

    monkeypatch.setattr(sac.Adam, "step", check)
    five_steps = dict(alpha=0, autotune=False, num_critics=1, tau=1, gamma=0.9)
    for kind in ("Walk", "StayOrQuit"):
        trained(
            "sac",
            **toy("sac", kind),
            **five_steps,
            learning_starts=20,
            total_timesteps=40,
            train_frequency=2,
        )
    assert checked == [True] * 40


@pytest.mark.parametrize("rho", [0, 0.9])
def test_the_noise_of_sac_is_standard_normal_with_the_correlation_asked_for(rho):
    args = sac.Args(noise_correlation=rho)
    with sac.open_envs(args) as envs:
        noise = sac.acting_noise(args, envs)
        draws = torch.cat([next(noise) for _ in range(4000)], dim=1)
    assert draws.var() == pytest.approx(1, abs=0.08)
    assert (draws[:, 1:] * draws[:, :-1]).mean() / draws.var() == pytest.approx(rho, abs=0.02)
    assert (draws[1:] * draws[:-1]).mean() == pytest.approx(0, abs=0.06)


def test_the_saturation_penalty_keeps_its_share_of_raw_advantages_for_any_size_of_reward():
    weights = []
    for scale in (1, 1024):
        envs = gym.make_vec("Pendulum-v1", 4, "sync")
        envs = gym.wrappers.vector.TransformReward(envs, lambda r, scale=scale: scale * r)
        reports = a2c_gae.train(a2c_gae.Args(norm_adv=False, total_timesteps=1000), envs)
        policy, _ = next(reports)
        policy.net[-1].bias.data += 2.6
        list(reports)
        weights.append(vector(policy))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
