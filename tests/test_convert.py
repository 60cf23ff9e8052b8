"""Each source layout becomes the same demonstrations."""

import json
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import zarr
from minari.data_collector import EpisodeBuffer
from support import Trap, one_line, tool

# Two episodes, of 2 and 3 steps. The first ends truly.
ALL_OBS = np.arange(7.0)[:, None].repeat(4, 1)
OBS, FINAL = ALL_OBS[[0, 1, 3, 4, 5]], ALL_OBS[[2, 6]]
ACTIONS, REWARDS = np.array([0, 1, 1, 0, 1]), np.arange(5.0)
IMITATION = dict(obs=ALL_OBS, acts=ACTIONS, rews=REWARDS, indices=[2], terminal=[True, False])
DIFFUSION = dict(state=OBS, action=ACTIONS, episode_ends=np.array([2, 5]))
WHOLE = dict(
    observations=OBS,
    actions=ACTIONS,
    rewards=REWARDS,
    final_observations=FINAL,
    terminals=[0, 1, 0, 0, 0],
    timeouts=[0, 0, 0, 0, 1],
)
BARE = dict(observations=OBS, actions=ACTIONS, terminals=[0] * 5, timeouts=[0, 1, 0, 0, 1])


def converted(source):
    Path("my démos.npz").unlink(missing_ok=True)
    tool("convert", source, "--out", "my démos.npz")
    return dict(np.load("my démos.npz"))


def test_imitations_layout_without_reading_its_pickled_infos(capsys):
    np.savez("s.npz", **IMITATION, infos=np.array([Trap()]))
    np.testing.assert_equal(converted("s.npz"), WHOLE)
    assert "2 episodes, 5 steps, mean return 5;" in capsys.readouterr().out
    assert not Path("sprung").exists()


@pytest.mark.parametrize("ends", [[2, 5], [2.0, 5.0], [2], [0, 2, 2, 5]])
def test_diffusion_policys_layout(ends):
    np.savez("s.npz", **{**DIFFUSION, "episode_ends": ends})
    np.testing.assert_equal(converted("s.npz"), BARE)


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_store_and_its_zip(version):
    root = zarr.open_group("s.zarr", mode="w", zarr_format=version)
    for name, array in DIFFUSION.items():
        root.create_array(f"{'meta' if name == 'episode_ends' else 'data'}/{name}", data=array)
    np.testing.assert_equal(converted("s.zarr"), BARE)
    np.testing.assert_equal(converted(shutil.make_archive("s", "zip", "s.zarr")), BARE)


def test_a_pickled_zarr_array_is_not_read():
    root = zarr.open_group("s.zarr", mode="w", zarr_format=2)
    root.create_array("data/action", data=ACTIONS, compressors=None)
    meta = Path("s.zarr/data/action/.zarray")
    meta.write_text(json.dumps({**json.loads(meta.read_text()), "compressor": {"id": "pickle"}}))
    meta.with_name("0").write_bytes(pickle.dumps(Trap()))
    assert "pickle" in one_line(converted, "s.zarr") and not Path("sprung").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_data_set_by_id_and_by_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    episodes = [
        EpisodeBuffer(
            observations=ALL_OBS[states],
            actions=ACTIONS[steps],
            rewards=REWARDS[steps],
            terminations=np.array(WHOLE["terminals"], bool)[steps],
            truncations=np.array(WHOLE["timeouts"], bool)[steps],
        )
        for states, steps in [(slice(0, 3), slice(0, 2)), (slice(3, 7), slice(2, 5))]
    ]
    minari.create_dataset_from_buffers("mine/two-v0", episodes, env=gym.make("CartPole-v1"))
    for source in ("mine/two-v0", "sets/mine/two-v0"):
        np.testing.assert_equal(converted(source), WHOLE)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({**IMITATION, "obs": OBS}, "obs must have 7 rows"),
        ({**IMITATION, "indices": [9]}, "indices"),
        ({**IMITATION, "obs": np.array([{}] * 7)}, "obs"),
        ({**DIFFUSION, "episode_ends": [4, 2]}, "episode_ends"),
        ({**DIFFUSION, "state": OBS * np.nan}, "NaN"),
        (dict(state=OBS, action=ACTIONS), "episode_ends"),
        (dict(x=OBS), "found x"),
        (WHOLE, "--demos"),
    ],
)
def test_ambiguous_sources_are_named_and_nothing_is_written(arrays, cause):
    np.savez("s.npz", **arrays)
    assert cause in one_line(converted, "s.npz")
    assert [path.name for path in Path().iterdir()] == ["s.npz"]


@pytest.mark.parametrize("source", ["nowhere", "nowhere.npz", "junk.npz"])
def test_unreadable_sources_are_named(source):
    Path("junk.npz").write_text("junk")
    assert source in one_line(converted, source)
