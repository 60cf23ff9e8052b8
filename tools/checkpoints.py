"""Save and restore what a script's `train` names as its state, without pickle."""

import os
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import RunError
from .files import whole_file

PLAIN = (bool, int, float, str, type(None))


def parts(thing: Any) -> dict[Any, Any]:
    """What a network, a container or an object such as a replay buffer consists of."""
    if isinstance(thing, torch.nn.Module):
        return {**dict(thing.named_parameters()), **dict(thing.named_buffers())}
    if isinstance(thing, list | tuple):
        return dict(enumerate(thing))
    if isinstance(thing, dict):
        return thing
    if hasattr(thing, "__dict__"):
        return {} if callable(thing) else vars(thing)
    raise RunError(f"a checkpoint cannot hold a {type(thing).__name__}: use a list or an array")


def is_ring(thing: Any) -> bool:
    return all(hasattr(thing, name) for name in ("count", "size", "stride", "real"))


def filled(part: Any, ring: Any) -> Any:
    """A part of a replay buffer, without the rows that were never written."""
    if isinstance(part, list):
        return [filled(each, ring) for each in part]
    return part[: ring.count + ring.stride] if np.shape(part)[:1] == (ring.size,) else part


def snapshot(thing: Any) -> Any:
    """Tensors and plain values. They share memory with the originals, so save them at once."""
    if isinstance(thing, np.generic):
        return thing.item()
    if isinstance(thing, PLAIN):
        return thing
    if isinstance(thing, np.ndarray | torch.Tensor):
        return torch.as_tensor(thing).detach()
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    if hasattr(thing, "state_dict") and not isinstance(thing, torch.nn.Module):
        return thing.state_dict()
    inside = parts(thing)
    if is_ring(thing):  # Most of a young replay buffer is empty.
        inside = {key: filled(part, thing) for key, part in inside.items()}
    return {key: snapshot(part) for key, part in inside.items()}


def restore(thing: Any, saved: Any) -> Any:
    """Put a snapshot back, in place wherever that can be done. Returns the restored thing."""
    if isinstance(thing, torch.Tensor):
        if thing.shape != saved.shape:
            return saved.to(thing.device, copy=True)
        thing.detach().copy_(saved)
    elif isinstance(thing, np.ndarray):
        thing[: len(saved)] = saved.numpy()
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = saved
    elif isinstance(thing, (*PLAIN, np.generic)):
        return saved.clone() if isinstance(saved, torch.Tensor) else saved
    elif hasattr(thing, "state_dict") and not isinstance(thing, torch.nn.Module):
        thing.load_state_dict(saved)
    else:
        inside = parts(thing)
        inside.update({key: restore(inside.get(key), value) for key, value in saved.items()})
        if isinstance(thing, list):
            thing[:] = [inside[i] for i in range(len(saved))]
        if is_ring(thing):  # Episodes restart, so the latest steps are about to lose their s′.
            thing.real[np.arange(thing.count - thing.stride, thing.count) % thing.size] = False
    return thing


def generator_states() -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()  # type: ignore[misc]
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    numpy = (name, torch.tensor(np.array(keys, np.int64)), *rest)
    return dict(python=random.getstate(), numpy=numpy, torch=torch.get_rng_state(), cuda=cuda)


def set_generators(states: dict[str, Any]) -> None:
    name, keys, *rest = states["numpy"]
    random.setstate(states["python"])
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(states["torch"].clone())
    torch.cuda.set_rng_state_all([state.clone() for state in states["cuda"]])


def save(path: Path, state: dict[str, Any], progress: dict[str, Any]) -> None:
    content = {"state": snapshot(state), "generators": generator_states(), "progress": progress}
    with whole_file(path, ".pt") as scratch, open(scratch, "wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch wraps the error of a full disk in its own.
            raise error.__context__ or error from None
        file.flush()
        os.fsync(file.fileno())  # A machine that is taken away does not empty its cache first.


def load(path: Path) -> dict[str, Any]:
    """The file is mapped, so that a large replay buffer is not in memory twice."""
    try:
        return torch.load(path, weights_only=True, map_location="cpu", mmap=True)
    except Exception as error:  # torch has many ways to reject a file.
        raise RunError(f"{path} is damaged ({type(error).__name__})") from None
