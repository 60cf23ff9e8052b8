"""`--compile`: turn a script's gradient steps, targets and acting into machine code."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor import cpp_builder, inductor_prims
from torch.utils._pytree import tree_map_only

from . import RunError
from .runs import source_digest
from .tracing import Record

# The digests of our scripts that keep their batches one size, and change nothing but tensors from
# step to step. An edit, even in a checkout, gives another digest and so takes the careful route.
STEADY = {
    "ppo": "9951ec15cc7f99704413ab3c0c81c6fe496cdcfc1c475922992c76266170a0cd",
    "a2c_gae": "a33e9c1c9f1f6d664ee2e9ebcef5b5c1f25324ee22c445ac4d5fa898a2e30d65",
    "dqn": "7548993e8b9b18a33f5dd4d2765552060c9e9b2bd32fc0ee34654c89894efe1b",
    "sac": "5d2c4089d126f5f1a0298048af96b8c22c9a1e1419ec84f3bc53357ed98a797a",
    "bc": "ce2b651ff73b8d006e722c08dbbb6862800d76b4c211aad65eff6960bdd016ca",
    "dagger": "54f70f8251d79cd8c26beb6867be7c0e11337aac598f04c813d495640d43353f",
    "flow_bc": "e7c5b19b29c4fe2c0482d3574989192d418c3edff45b78261e46aec56cf523ac",
}
TARGETS = "next_value", "td_target"
ACTING = "choose", "epsilon_greedy_action"
# With `fallback_random`, compiled code draws the same noise as plain code does.
ON_CPU: Any = {"cpp_wrapper": True, "fallback_random": True}
ON_CUDA: Any = {"triton.cudagraphs": True, "fallback_random": True}


def compile_script(script: Any, args: Any) -> None:
    """Replace the functions that the loop spends its time in. Each compiles at its first call."""
    require_compiler()
    torch._dynamo.config.trace_autograd_ops = True
    if args.device == "cuda":
        compiled = as_cuda_graph
        pin_state(script.Adam)
    elif source_digest(Path(script.__file__)) in STEADY.values():
        compiled = as_record
        if hasattr(args, "total_timesteps"):
            compile_acting(script)
    else:
        compiled = as_checked

    script._fused_adam_ = adam_formula
    descend, of_each = detaching(script.Adam.descend), dict[Any, Callable]()

    def descend_compiled(optimizer: Any, *inputs: Any) -> Any:
        if optimizer not in of_each:
            of_each[optimizer] = compiled(descend)
        return of_each[optimizer](optimizer, *inputs)

    script.Adam.descend = descend_compiled
    for name in filter(vars(script).get, TARGETS):
        setattr(script, name, compiled(getattr(script, name)))


def require_compiler() -> None:
    try:
        cpp_builder.get_cpp_compiler()
    except RuntimeError:
        raise RunError("--compile needs a C++ compiler: install one, or set CXX to yours") from None


def as_record(function: Callable) -> Callable:
    records: list[Record] = []

    def call(*inputs: Any) -> Any:
        if records:
            return records[0](*inputs)
        records.append(Record(function, inputs, ON_CPU))
        return records[0].first

    return call


def as_checked(function: Callable) -> Callable:
    """An edited script may change anything between calls, and `torch.compile` notices that."""
    return torch.compile(function, options=ON_CPU)


def as_cuda_graph(function: Callable) -> Callable:
    graph = torch.compile(function, options=ON_CUDA)

    def call(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        # A graph writes over its results when it runs again, so the caller gets copies.
        return tree_map_only(Tensor, torch.clone, graph(*inputs))

    return call


def pin_state(adam: Any) -> None:
    """A CUDA graph may change only tensors that are promised to stay where they are."""
    construct = adam.__init__

    def construct_pinned(self: Any, *models: Any, **options: Any) -> None:
        construct(self, *models, **options)
        for tensor in [*self.weights, *self.means, *self.squares, self.count, self.rate]:
            torch._dynamo.mark_static_address(tensor)

    adam.__init__ = construct_pinned


def compile_acting(script: Any) -> None:
    """Only the way of acting that comes first, which is training's, is worth compiling."""
    to_tensor = script.Normalizer.tensor
    script.Normalizer.tensor = lambda self, x: x if torch.is_tensor(x) else to_tensor(self, x)
    owner = getattr(script, "SquashedPolicy", script)
    name = next(filter(vars(owner).get, ACTING))
    plain, first = getattr(owner, name), list[tuple]()
    fast = as_record(torch.no_grad()(inspect.unwrap(plain)))  # Inference mode cannot be recorded.

    def act(model: Any, obs: Any, *rest: Any) -> Any:
        rows = to_tensor(model.normalize, obs)
        kind = model, rows.shape, rows.dtype, *map(type, rest)
        if not first and bool not in kind:  # Training never passes `greedy`.
            first.append(kind)
        if kind not in first:
            return plain(model, rows, *rest)
        return fast(model, rows, *map(torch.as_tensor, rest))  # DQN's ε must not become a constant.

    setattr(owner, name, act)


def detaching(plain: Callable) -> Callable:
    """A compiled function cannot return tensors whose gradients it has taken."""

    def descend(optimizer: Any, *inputs: Any) -> Any:
        result = plain(optimizer, *inputs)
        return tuple(x.detach() for x in result) if isinstance(result, tuple) else result.detach()

    return descend


def adam_formula(
    *state: list[Tensor], lr: Tensor, beta1: float, beta2: float, eps: float, **rare: Any
) -> None:
    """What torch's kernel for Adam does, as a formula that is compiled with the gradients."""
    weights, grads, means, squares, peaks, counts = state
    count = counts[0].double()
    corrections = torch.stack([lr / (1 - beta1**count), (1 - beta2**count).sqrt()]).float()
    # This puts them in memory. The compiler would otherwise take the powers anew for each weight.
    rate, root = inductor_prims.force_stride_order(corrections, [1])
    for i, (weight, grad, mean, square) in enumerate(zip(weights, grads, means, squares)):
        grad = -grad if rare["maximize"] else grad
        grad = grad + rare["weight_decay"] * weight if rare["weight_decay"] else grad
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad * grad, 1 - beta2)
        square = peaks[i].clamp_(min=square) if rare["amsgrad"] else square
        weight.sub_(rate * mean / (square.sqrt() / root + eps))
