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
    "ppo": "1e41e76ca7165c9c13792b2ac70c587255eba5f544d6850d7ca91759cef2ccdb",
    "a2c_gae": "d92a2c149623952ef53af18f2b4527f631a67de899aa96649bc425a2e861a6bc",
    "dqn": "7befc1f7d686cd2e730d8fb8b5ebeb86ee9abf707e168aedb3e469191f97c91b",
    "sac": "809ba9c9b8fb88d1e2ccc97b13c6b97930d921f64df9d36cf76c9e58546bb10c",
    "bc": "f44a327102368bea5997bd02e2d6cacffc2213c67eaeba1644af26b3ed10d738",
    "dagger": "78711ec9bb0a45bdb0234bc27aa00aed0a0e59cd759c3a98c0323e279913a884",
    "flow_bc": "be9ba57370e15e2e9198ff8cb746e09e7006d2798b3940981bba27c48fa66505",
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
