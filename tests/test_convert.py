"""Each source layout becomes the same demonstrations, and a bad source gets one line."""

import json
import pickle
import re
import shutil
import tracemalloc
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from minari.data_collector import EpisodeBuffer
from support import Trap, one_line, tool

from tools import RunError, demos
from tools.demos import Episode, write_demos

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
EPISODES = [(slice(0, 3), slice(0, 2)), (slice(3, 7), slice(2, 5))]  # rows of ALL_OBS, and steps
UNEXPLAINED = {**WHOLE, **BARE}  # The source does not say that the first ending is true.


def converted(source, *flags):
    Path("my démos.npz").unlink(missing_ok=True)
    tool("convert", source, "--out", "my démos.npz", *flags)
    with np.load("my démos.npz") as file:
        return dict(file)


def refused(source, *flags):
    """The error's line, after checking that nothing was left behind and no code was run."""
    Path("my démos.npz").unlink(missing_ok=True)
    before = set(Path().iterdir())
    line = one_line(converted, source, *flags)
    assert set(Path().iterdir()) == before
    assert not re.search("unpickl|allow_pickle|pickle.load", line)
    return line


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def hdf5(arrays):
    with h5py.File("s.hdf5", "w") as file:
        file.update(arrays)
    return "s.hdf5"


# imitation


def test_imitations_npz_without_reading_its_pickled_infos(capsys):
    np.savez("s.npz", **IMITATION, infos=np.array([Trap()]))
    np.testing.assert_equal(converted("s.npz"), UNEXPLAINED)
    assert "2 episodes, 5 steps, mean return 5;" in capsys.readouterr().out
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("terminal", "limit", "wanted"),
    [([True, True], 3, WHOLE), ([True, False], 9, WHOLE), ([True, True], 2, UNEXPLAINED)],
)
def test_imitations_terminal_is_a_true_ending_only_before_the_limit(terminal, limit, wanted):
    np.savez("s.npz", **{**IMITATION, "terminal": terminal})
    np.testing.assert_equal(converted("s.npz", "--time-limit", limit), wanted)


def imitation_folder(obs=ALL_OBS, kind=None):
    """One shard for each episode. The listed order is not that of the names."""
    Path("final.npz").mkdir()
    shards = [{"filename": "b.arrow"}, {"filename": "a.arrow"}]
    Path("final.npz/state.json").write_text(json.dumps({"_data_files": shards}))
    for shard, (states, steps) in zip(shards, EPISODES):
        row = dict(acts=[ACTIONS[steps]], rews=[REWARDS[steps]], infos=[["{}"]], terminal=[True])
        table = pa.table({**row, "obs": pa.array([obs[states].tolist()], kind)})
        with pa.ipc.new_stream(f"final.npz/{shard['filename']}", table.schema) as stream:
            stream.write_table(table)
    return "final.npz"


def test_imitations_arrow_folder():
    np.testing.assert_equal(converted(imitation_folder()), UNEXPLAINED)
    np.testing.assert_equal(converted("final.npz", "--time-limit", 3), WHOLE)
    assert "whole folder" in refused("final.npz/a.arrow")
    Path("final.npz/a.arrow").unlink()
    assert "a.arrow" in refused("final.npz")


def test_imitations_pictures_keep_their_shape_and_type():
    pictures = np.arange(42, dtype=np.uint8).reshape(7, 2, 3)
    found = converted(imitation_folder(pictures, pa.list_(pa.list_(pa.list_(pa.uint8())))))
    np.testing.assert_array_equal(found["final_observations"], pictures[[2, 6]], strict=True)


# Diffusion Policy


@pytest.mark.parametrize("ends", [[2, 5], [2.0, 5.0], [2], [0, 2, 2, 5]])
def test_diffusion_policys_layout(ends):
    np.savez("s.npz", **{**DIFFUSION, "episode_ends": ends})
    np.testing.assert_equal(converted("s.npz"), BARE)


def test_observations_are_joined_in_the_order_given_and_a_doubt_lists_them():
    picture = np.arange(20, dtype=np.uint8).reshape(5, 2, 2)
    np.savez("s.npz", **without(DIFFUSION, "state"), img=picture, grip=REWARDS)
    assert refused("s.npz").endswith("--obs-key one or more of: img grip")
    assert "no observations hand; give --obs-key" in refused("s.npz", "--obs-key", "img", "hand")
    alone = converted("s.npz", "--obs-key", "img")["observations"]
    np.testing.assert_array_equal(alone, picture, strict=True)
    both = converted("s.npz", "--obs-key", "grip", "img")["observations"]
    np.testing.assert_equal(both, np.column_stack([REWARDS, picture.reshape(5, 4)]))


def zarr_store(path="s.zarr", version=2, arrays=DIFFUSION, shard=None):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    for name, array in arrays.items():
        root.create_array(
            f"{'meta' if name == 'episode_ends' else 'data'}/{name}",
            data=array,
            chunks=(2, *array.shape[1:]),
            shards=shard and (shard, *array.shape[1:]),
        )
    return path


@pytest.mark.parametrize(("version", "shard"), [(2, None), (3, None), (3, 4)])
def test_a_zarr_store_whole_and_with_a_chunk_missing(version, shard, monkeypatch):
    monkeypatch.setattr(demos, "BLOCK_BYTES", 1)  # Episodes then straddle the blocks.
    store = zarr_store("outer/pusht/s.zarr", version, shard=shard)

    def forms():
        zips = [shutil.make_archive(*form) for form in [("a", "zip", store), ("b", "zip", "outer")]]
        return [store, *zips]

    for source in forms():
        np.testing.assert_equal(converted(source), BARE)
    Path(store, "data/action", "0" if version == 2 else "c/0").unlink()
    for source in forms():
        line = refused(source)
        assert f"action lacks 1 of its {2 if shard else 3} chunks" in line
        assert "--allow-missing" in line


def test_chunks_that_zarr_left_out_as_zeros_can_be_allowed_but_not_the_ends():
    actions = np.array([0, 0, 1, 0, 1])
    zarr_store(arrays={**DIFFUSION, "action": actions})
    assert "--allow-missing" in refused("s.zarr")
    np.testing.assert_equal(converted("s.zarr", "--allow-missing"), {**BARE, "actions": actions})
    Path("s.zarr/meta/episode_ends/0").unlink()
    assert "episode_ends lacks" in refused("s.zarr", "--allow-missing")


@pytest.mark.parametrize("codec", ["pickle", "jpeg2k"])
def test_an_unsafe_or_unknown_codec_stops_only_the_array_that_has_it(codec):
    zarr_store(arrays={**DIFFUSION, "img": OBS})
    meta = Path("s.zarr/data/img/.zarray")
    meta.write_text(json.dumps({**json.loads(meta.read_text()), "compressor": {"id": codec}}))
    meta.with_name("0.0").write_bytes(pickle.dumps(Trap()))
    assert codec in refused("s.zarr", "--obs-key", "img")
    np.testing.assert_equal(converted("s.zarr"), BARE)


def test_a_zip_of_two_stores_names_them():
    zarr_store("outer/one.zarr"), zarr_store("outer/two.zarr")
    assert "one.zarr/, two.zarr/" in refused(shutil.make_archive("s", "zip", "outer"))


# D4RL and robomimic

D4RL = {**without(WHOLE, "final_observations"), "next_observations": OBS + 1}


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"rewards": REWARDS[:, None], "terminals": np.array([[0.0, 1, 0, 0, 0]]).T},
        {"timeouts": [0, 1, 0, 0, 0]},  # Both flags are set, and the last episode is cut short.
        {"infos": REWARDS, "metadata/algorithm": "SAC"},
    ],
)
def test_d4rls_layout(change):
    np.testing.assert_equal(converted(hdf5({**D4RL, **change})), WHOLE)


def test_d4rl_without_timeouts_needs_the_limit():
    source = hdf5(without(D4RL, "timeouts"))
    assert "--time-limit" in refused(source)
    np.testing.assert_equal(converted(source, "--time-limit", 3), WHOLE)
    assert converted(source, "--time-limit", 2)["timeouts"].tolist() == [0, 0, 0, 1, 1]
    assert "at least 1" in refused(source, "--time-limit", 0)


def test_d4rls_goals_can_join_the_observations():
    source = hdf5({**D4RL, "infos/goal": -OBS})
    found = converted(source, "--obs-key", "observations", "infos/goal")
    wanted = {**without(WHOLE, "final_observations"), "observations": np.hstack([OBS, -OBS])}
    np.testing.assert_equal(found, wanted)


def robomimic_arrays():
    arrays = {"mask/train": [b"demo_2"]}
    for name, (states, steps) in zip(["demo_2", "demo_10"], EPISODES):
        demo = dict(actions=ACTIONS[steps], rewards=REWARDS[steps], dones=REWARDS[steps] >= 0)
        for key, seen in dict(hand=ALL_OBS[states, :3], cube=ALL_OBS[states, 3:]).items():
            demo |= {f"obs/{key}": seen[:-1], f"next_obs/{key}": seen[1:]}
        arrays |= {f"data/{name}/{key}": array for key, array in demo.items()}
    return arrays


def test_robomimics_demos_come_in_the_order_of_their_numbers():
    arrays, keys = robomimic_arrays(), ["--obs-key", "hand", "cube"]
    assert refused(hdf5(arrays)).endswith("one or more of: cube hand")
    np.testing.assert_equal(converted("s.hdf5", *keys), UNEXPLAINED)
    hdf5({name: array for name, array in arrays.items() if "next_obs" not in name})
    np.testing.assert_equal(converted("s.hdf5", *keys), {**BARE, "rewards": REWARDS})
    hdf5({**arrays, "data/demo_10/obs/cube": OBS})
    assert "in demo_10, cube must have 3 rows" in refused("s.hdf5", *keys)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"data/demo_0/states": OBS}, "dataset_states_to_obs"),
        ({"data/other": OBS}, "not other"),
        ({"episode_0/actions": ACTIONS}, "Minari"),
        ({"qpos": OBS}, "found qpos"),
        (without(D4RL, "terminals"), "must have terminals"),
        ({**D4RL, "rewards": OBS}, "one number in each row"),
        ({**D4RL, "observations": ALL_OBS}, "observations must have 5 rows"),
        ({**without(D4RL, "observations"), "observations/x": OBS}, "array of numbers"),
    ],
)
def test_other_hdf5_files_are_explained(arrays, cause):
    assert cause in refused(hdf5(arrays))


# LeRobot

LEROBOT_FILES = {
    "v2.1": {"chunk-999/episode_999999": slice(0, 2), "chunk-1000/episode_1000000": slice(2, 5)},
    "v3.0": {"chunk-000/file-000": slice(0, 5)},
}


def lerobot_folder(version, change=()):
    columns = {
        "observation.state": pa.array(OBS.tolist(), pa.list_(pa.float32(), 4)),
        "action": ACTIONS,
        "next.reward": REWARDS,
        "next.done": [False, True, False, False, True],
        "episode_index": [0, 0, 1, 1, 1],
        "frame_index": [0, 1, 0, 1, 2],
        **dict(change),
    }
    features = {name: {"dtype": "float32"} for name in columns}
    features["observation.image"] = {"dtype": "video"}
    Path("set/meta").mkdir(parents=True)
    info = dict(codebase_version=version, total_frames=5, features=features)
    Path("set/meta/info.json").write_text(json.dumps(info))
    for name, rows in LEROBOT_FILES.get(version, {}).items():
        path = Path(f"set/data/{name}.parquet")
        path.parent.mkdir(parents=True)
        pq.write_table(pa.table(columns)[rows], path, row_group_size=3)
    return "set"


@pytest.mark.parametrize("version", LEROBOT_FILES)
def test_lerobots_layouts(version):
    found = converted(lerobot_folder(version))
    np.testing.assert_equal(found, {**BARE, "rewards": REWARDS})
    assert found["observations"].dtype == np.float32
    assert "choose from observation.state" in refused("set", "--obs-key", "observation.image")


def test_lerobot_with_two_states_needs_a_choice():
    keys = ["observation.state", "observation.effort"]
    lerobot_folder("v3.0", {keys[1]: REWARDS})
    assert refused("set").endswith(" ".join(keys))
    found = converted("set", "--obs-key", *keys)["observations"]
    np.testing.assert_equal(found, np.column_stack([OBS, REWARDS]))


def test_a_part_of_a_lerobot_data_set_must_be_allowed():
    shutil.rmtree(Path(lerobot_folder("v2.1"), "data/chunk-999"))
    assert "3 of its 5 frames" in refused("set")
    np.testing.assert_equal(converted("set", "--allow-missing")["actions"], ACTIONS[2:])


@pytest.mark.parametrize(
    ("version", "change", "cause"),
    [
        ("v1.6", {}, "v1.6"),
        ("v3.0", {"frame_index": [0, 1, 0, 2, 1]}, "episode 1 has frames"),
        ("v3.0", {"episode_index": [0, 0, 1, 0, 0]}, "episode 0 has frames"),
        ("v3.0", {"action": [0, None, 1, 0, 1]}, "action has empty entries"),
        ("v3.0", {"action": [[0, 1], [0], [0, 1, 2], [0, 1], [0, 1]]}, "different lengths"),
    ],
)
def test_faulty_lerobot_data_sets_are_explained(version, change, cause):
    assert cause in refused(lerobot_folder(version, change))


# Minari


@pytest.fixture
def minari_set(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    Path("sets").mkdir()

    def create(space, observe, storage):
        episodes = [
            EpisodeBuffer(
                observations=observe(ALL_OBS[states]),
                actions=ACTIONS[steps],
                rewards=REWARDS[steps],
                terminations=np.array(WHOLE["terminals"], bool)[steps],
                truncations=np.array(WHOLE["timeouts"], bool)[steps],
            )
            for states, steps in EPISODES
        ]
        spaces = dict(observation_space=space, action_space=gym.spaces.Discrete(2))
        minari.create_dataset_from_buffers("mine/two-v0", episodes, data_format=storage, **spaces)

    return create


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_a_minari_data_set_by_id_and_by_folder(minari_set, storage):
    assert "minari download mine/two-v0" in refused("mine/two-v0")
    minari_set(gym.spaces.Box(0, 9, (4,), float), lambda obs: obs, storage)
    for source in ("mine/two-v0", "sets/mine/two-v0", "sets/mine/two-v0/data"):
        np.testing.assert_equal(converted(source), WHOLE)
    path = Path("sets/mine/two-v0/data/metadata.json")
    path.write_text(json.dumps(without(json.loads(path.read_text()), "action_space")))
    assert "must state" in refused("mine/two-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minaris_nested_observations_are_laid_out_as_gymnasium_flattens_them(minari_set, storage):
    box, discrete = gym.spaces.Box(0, 9, (4,), np.uint8), gym.spaces.Discrete(7)
    space = gym.spaces.Dict({"view": box, "pair": gym.spaces.Tuple([discrete, box])})

    def observe(obs):
        view = obs.astype(np.uint8)
        return {"view": view, "pair": (obs[..., 0].astype(int), view + 1)}

    minari_set(space, observe, storage)
    wanted = np.array([gym.spaces.flatten(space, observe(obs)) for obs in OBS], np.uint8)
    np.testing.assert_array_equal(converted("mine/two-v0")["observations"], wanted, strict=True)
    np.testing.assert_equal(converted("mine/two-v0", "--obs-key", "view"), WHOLE)


# Sources that are not read


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({**IMITATION, "obs": OBS}, "obs must have 7 rows"),
        ({**IMITATION, "indices": [9]}, "indices"),
        ({**IMITATION, "obs": np.array([Trap()] * 7)}, "obs is damaged or holds Python objects"),
        ({**DIFFUSION, "episode_ends": [4, 2]}, "episode_ends"),
        ({**DIFFUSION, "state": np.where(OBS == 4, np.nan, OBS)}, "episode 1, observations hold"),
        ({**DIFFUSION, "state": OBS.astype(str)}, "state must be an array of numbers"),
        (dict(state=OBS[:0], action=ACTIONS[:0], episode_ends=[]), "no steps"),
        (dict(state=OBS, action=ACTIONS), "must have episode_ends"),
        (dict(x=OBS), "found x"),
        (WHOLE, "give it to --demos"),
    ],
)
def test_ambiguous_npz_files_are_explained(arrays, cause):
    np.savez("s.npz", **arrays)
    assert cause in refused("s.npz")


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("nowhere", "check the path"),
        ("nowhere.npz", "check the path"),
        ("junk.npz", "numpy.savez"),
        ("expert.pkl", "numpy.savez"),
        ("one.npy", "numpy.savez"),
        ("folder", "holds notes.txt"),
        ("folder.zip", "unpack it"),
        ("half.npz", "damaged or incomplete"),
        ("s.hdf5", "damaged or incomplete"),
    ],
)
def test_unreadable_sources_are_named_with_what_to_do_next(source, advice):
    Path("junk.npz").write_text("junk")
    Path("expert.pkl").write_bytes(pickle.dumps(Trap()))
    np.save("one.npy", OBS)
    Path("folder").mkdir()
    Path("folder/notes.txt").write_text("notes")
    shutil.make_archive("folder", "zip", "folder")
    np.savez("half.npz", **DIFFUSION)
    for path in map(Path, ["half.npz", hdf5(D4RL)]):
        path.write_bytes(path.read_bytes()[:400])
    line = refused(source)
    assert source in line and advice in line


# Writing


def episode(obs, rewards=None):
    return Episode(obs, np.zeros(len(obs), int), rewards, False, obs[-1])


@pytest.mark.parametrize(
    "dtypes", [["uint8"], ["bool"], ["float64"], ["float16"], [">f4"], ["int64", "float64"]]
)
def test_observations_keep_their_type_or_widen_to_hold_every_episode(dtypes, monkeypatch):
    monkeypatch.setattr(demos, "BLOCK_BYTES", 16)
    parts = [np.asfortranarray(OBS / 3).astype(dtype) for dtype in dtypes]
    write_demos(Path("d.npz"), map(episode, parts))
    with np.load("d.npz") as file:
        np.testing.assert_array_equal(file["observations"], np.concatenate(parts), strict=True)
        assert file["final_observations"].dtype == file["observations"].dtype


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (episode(OBS[:, :2]), "change shape"),
        (episode(OBS, REWARDS), "rewards must be in all episodes or none"),
        (episode(OBS, REWARDS[:2]), "rewards must have 5 rows"),
    ],
)
def test_episodes_that_disagree_are_refused(second, cause):
    with pytest.raises(RunError, match=f"in episode 1, .*{cause}"):
        write_demos(Path("d.npz"), [episode(OBS), second])
    assert not list(Path().iterdir())


def test_pictures_pass_through_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr(demos, "BLOCK_BYTES", 2**18)
    pictures, flags = np.ones((2000, 64, 64, 3), np.uint8), np.arange(2000) % 50 == 49
    source = hdf5(dict(observations=pictures, actions=flags, terminals=flags, timeouts=flags))
    tracemalloc.start()
    try:
        tool("convert", source, "--out", "d.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < pictures.nbytes / 4 and Path("d.npz").stat().st_size > pictures.nbytes
