"""What is compared: the peers' tuned settings, ours, and ours in the peers' terms."""

from typing import Any

from tools.scripts import load_script

type Settings = dict[str, Any]
CARTPOLE, PENDULUM, CHEETAH = "CartPole-v1", "Pendulum-v1", "HalfCheetah-v5"

# RL Zoo's settings. `steps`, `n_envs`, `hidden`, `decay` and `normalize` are read by peer_rl.
ZOO: dict[tuple[str, str], Settings] = {
    ("ppo", CARTPOLE): dict(
        steps=100_000,
        n_envs=8,
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=1e-3,
        clip_range=0.2,
        decay=["learning_rate", "clip_range"],
    ),
    ("ppo", PENDULUM): dict(
        steps=100_000,
        n_envs=4,
        n_steps=1024,
        n_epochs=10,
        gamma=0.9,
        learning_rate=1e-3,
        use_sde=True,
        sde_sample_freq=4,
    ),
    ("a2c_gae", CARTPOLE): dict(steps=500_000, n_envs=8, ent_coef=0.0),
    ("dqn", CARTPOLE): dict(
        steps=50_000,
        hidden=[256, 256],
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1000,
        train_freq=256,
        gradient_steps=128,
        target_update_interval=10,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
    ),
    ("sac", PENDULUM): dict(steps=20_000, learning_rate=1e-3),
}

# RL Zoo's settings for Atari.
ZOO_ATARI: dict[str, Settings] = {
    "ppo": dict(
        steps=10**7,
        n_envs=8,
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        ent_coef=0.01,
        learning_rate=2.5e-4,
        clip_range=0.1,
        decay=["learning_rate", "clip_range"],
    ),
    "dqn": dict(
        steps=10**7,
        learning_rate=1e-4,
        batch_size=32,
        buffer_size=100_000,
        learning_starts=100_000,
        train_freq=4,
        target_update_interval=1000,
        exploration_fraction=0.1,
        exploration_final_eps=0.01,
    ),
}

# The recipes for Pong, less what Stable-Baselines3's DQN lacks, and with learning from the start.
EQUAL_PONG: dict[str, Settings] = {
    "ppo": dict(num_envs=16, num_steps=64, update_epochs=3, num_minibatches=8),
    "dqn": dict(
        batch_size=64,
        train_frequency=8,
        buffer_size=100_000,
        target_network_frequency=1000,
        n_step=1,
        double_q=False,
        layer_norm=False,
        loss="huber",
    ),
}

# Our settings for the time to the threshold, as changes to the defaults.
OURS: dict[tuple[str, str], Settings] = {
    ("ppo", CARTPOLE): {},
    ("ppo", PENDULUM): dict(num_envs=16, num_steps=64, gamma=0.9, total_timesteps=100_000),
    ("a2c_gae", CARTPOLE): {},
    ("dqn", CARTPOLE): {},
    ("sac", PENDULUM): {},
}

# Where the libraries' defaults meet: a short budget, and one at which SB3 has levelled off.
UNTUNED = [
    ("ppo", "InvertedDoublePendulum-v5", 60_000, 200_000),
    ("ppo", "FrozenLake-v1", 30_000, 100_000),
    ("a2c_gae", "InvertedPendulum-v5", 30_000, 100_000),
    ("a2c_gae", "FrozenLake-v1", 30_000, 100_000),
    ("dqn", "FrozenLake-v1", 30_000, 200_000),
    ("sac", "InvertedPendulum-v5", 4000, 20_000),
]


def equal_settings(algorithm: str, env_id: str, width: int) -> Settings:
    """Settings under which every library does the same arithmetic for each step."""
    endless = 10**7
    replay = dict(total_timesteps=endless, learning_starts=1000, buffer_size=100_000)
    replay |= dict(num_envs=8, train_frequency=8, batch_size=128)
    if width > 64:
        replay |= dict(num_envs=1, train_frequency=1, batch_size=256)
    expert = "benchmarks.experts:" + ("balance" if env_id == CARTPOLE else "wiggle")
    cloning = dict(expert=expert, demo_episodes=4, batch_size=256)
    settings: dict[str, Settings] = {
        "ppo": dict(
            total_timesteps=endless, num_envs=4, num_steps=128, update_epochs=4, num_minibatches=4
        ),
        "a2c_gae": dict(total_timesteps=endless, num_envs=8, num_steps=16, critic_updates=1),
        "dqn": dict(**replay, n_step=1, double_q=False, layer_norm=False, loss="huber"),
        "sac": replay,
        "bc": dict(**cloning, num_updates=endless),
        "dagger": dict(**cloning, rounds=1000, num_envs=4, updates_per_round=550),
    }
    return {**settings[algorithm], "hidden": [width, width], "learning_rate": 3e-4}


def in_peer_terms(algorithm: str, changes: Settings) -> Settings:
    """Our defaults with these changes, as far as Stable-Baselines3's keywords can say them."""
    if algorithm in ("bc", "dagger"):
        return changes
    a = load_script(algorithm).Args(**changes)
    peer = dict(steps=a.total_timesteps, n_envs=a.num_envs, hidden=a.hidden, gamma=a.gamma)
    peer |= dict(learning_rate=a.learning_rate, decay=["learning_rate"])
    if algorithm in ("ppo", "a2c_gae"):
        peer |= dict(n_steps=a.num_steps, gae_lambda=a.gae_lambda)
    else:  # The peers count rounds of all the environments, where we count single steps.
        peer |= dict(train_freq=max(1, a.train_frequency // a.num_envs))
        peer |= dict(gradient_steps=max(1, a.num_envs // a.train_frequency))
        peer |= {
            name: getattr(a, name) for name in ("batch_size", "buffer_size", "learning_starts")
        }
    if algorithm == "ppo":
        peer |= dict(n_epochs=a.update_epochs, max_grad_norm=a.max_grad_norm)
        peer |= dict(batch_size=a.num_envs * a.num_steps // a.num_minibatches)
    elif algorithm == "a2c_gae":
        peer |= dict(normalize_advantage=a.norm_adv, use_rms_prop=False)
    elif algorithm == "dqn":
        peer |= dict(n_steps=a.n_step, target_update_interval=a.target_network_frequency)
        peer |= dict(exploration_fraction=a.exploration_fraction, exploration_final_eps=a.end_e)
    else:
        peer |= dict(tau=a.tau, ent_coef=f"auto_{a.alpha}")
    return peer
