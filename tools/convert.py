"""Turn other projects' demonstrations into one file that `--demos` takes."""

from pathlib import Path

import tyro

from . import RunError
from .demos import write_demos
from .files import whole_file
from .readers import Options, read_episodes


def convert(
    source: tyro.conf.Positional[str],
    out: Path,
    obs_key: tuple[str, ...] = (),
    time_limit: int | None = None,
    allow_missing: bool = False,
) -> None:
    """Convert demonstrations from D4RL, Diffusion Policy, imitation, LeRobot, Minari or robomimic.

    Args:
        source: An .npz, HDF5 or zip file, a data set's folder, or a local Minari id.
        out: A new .npz file.
        obs_key: The arrays to take as observations. Several are joined in this order.
        time_limit: The environment's limit on steps. Where the source does not say why an
            episode ended, a shorter one then counts as a true ending.
        allow_missing: Read a zarr store's absent chunks as its fill value, and accept a part of a
            LeRobot data set.
    """
    if time_limit is not None and time_limit < 1:
        raise RunError(f"--time-limit must be at least 1, not {time_limit}")
    options = Options(obs_key, time_limit, allow_missing)
    with whole_file(out, ".npz", overwrite=False) as path:
        try:
            report = write_demos(path, read_episodes(source, options))
        except ImportError:
            raise
        except Exception as error:  # Each library has its own ways to reject a file.
            reason = str(error)
            if not isinstance(error, RunError | MemoryError) and not getattr(error, "errno", None):
                reason = f"it is damaged or incomplete ({reason}); download or write it again"
            raise RunError(f"cannot convert {source}: {reason}") from None
    print(f"{report}; saved to {out}")
