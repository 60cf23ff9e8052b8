"""`--compile`: turn a script's gradient steps, targets and acting into machine code."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor import cpp_builder
from torch.utils._pytree import tree_map_only

from . import RunError
from .runs import source_digest
from .tracing import Record

# The digests of our scripts that keep their batches one size, and change nothing but tensors from
# step to step. An edit, even in a checkout, gives another digest and so takes the careful route.
STEADY = {
    "ppo": "647ecc2c1ff9f11feb2783a94cc1b3ef77eb98fef69d212d87f5b495734bbc5e",
    "a2c_gae": "198f4e35313fce54a6a5907c8d375d92688442fa3f0ed91d83e61862d5441578",
    "dqn": "947e4eab0d233981c31e425b92d9645a96316c7f9a91fef1bf362ad5fa79f61a",
    "sac": "68f0b1f6e65f765c1b4c2c7306c999169201e7fe6208b919aade30d033b33368",
    "bc": "6fc4217949ce73992bca8b68fe167b920eb0a6a850aae6fb10623856d4ec5d72",
    "dagger": "e78760ead2a0d933a9cc9bab810aaea499d31c5f4c738d8842064464f3337fe4",
    "flow_bc": "54981d472852e8036895e410b2163a7c452bc60a8356c4a658982a84fccf0ae7",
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
    rate, root = (lr / (1 - beta1**count)).float(), (1 - beta2**count).sqrt().float()
    for i, (weight, grad, mean, square) in enumerate(zip(weights, grads, means, squares)):
        grad = -grad if rare["maximize"] else grad
        grad = grad + rare["weight_decay"] * weight if rare["weight_decay"] else grad
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad * grad, 1 - beta2)
        square = peaks[i].clamp_(min=square) if rare["amsgrad"] else square
        weight.sub_(rate * mean / (square.sqrt() / root + eps))
