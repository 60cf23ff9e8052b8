"""Record what a function does to tensors, and compile the record into one piece of machine code.

`torch.compile` checks its assumptions at every call, which takes longer than a small network does.
A record checks only shapes, so it suits a function whose every changing input is a tensor.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from .products import replacements


class Record:
    """A function as machine code. Recording calls the function, and `first` is that result."""

    def __init__(self, function: Callable, inputs: tuple, options: dict[str, Any]) -> None:
        given, outputs = [*tensors_in(inputs)], list[Tensor]()

        def run(*_: Tensor) -> list[Tensor]:
            with KeepTensors() as mode:
                result = function(*inputs)
            self.is_tuple, self.is_array = isinstance(result, tuple), mode.wants_array
            outputs.extend(tensors_in([result]))
            return outputs

        graph, self.state = with_state_as_inputs(make_fx(run, replacements())(*given))
        self.code = machine_code(graph, [x.detach() for x in given] + self.state, options)
        self.first = self.pack(outputs)

    def __call__(self, *inputs: Any) -> Any:
        return self.pack(self.code([*tensors_in(inputs), *self.state]))

    def pack(self, outputs: list[Tensor]) -> Any:
        if self.is_tuple:
            return tuple(outputs)
        return outputs[0].numpy() if self.is_array else outputs[0]


def tensors_in(things: Iterable) -> Iterator[Tensor]:
    for thing in things:
        if isinstance(thing, Tensor):
            yield thing
        elif isinstance(thing, tuple):
            yield from tensors_in(thing)
        elif isinstance(thing, partial):
            yield from tensors_in(thing.args)


class KeepTensors(TorchFunctionMode):
    """A record cannot follow its result into numpy, so that conversion is made after it."""

    wants_array = False

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call is Tensor.numpy:
            self.wants_array = True
            return args[0]
        return call(*args, **kwargs or {})


def with_state_as_inputs(recorded: GraphModule) -> tuple[GraphModule, list[Tensor]]:
    """The same graph with inputs for the weights and the like, which must not count as constant."""
    graph, nodes = Graph(), recorded.graph.nodes
    copies = {node: graph.placeholder(node.name) for node in nodes if node.op == "placeholder"}
    read = {node: getattr(recorded, node.target) for node in nodes if node.op == "get_attr"}
    state = {x: graph.placeholder(f"state{i}") for i, x in enumerate(dict.fromkeys(read.values()))}
    copies |= {node: state[x] for node, x in read.items()}
    graph.output(graph.graph_copy(recorded.graph, copies))
    for node in graph.nodes:
        node.meta.clear()
    return GraphModule({}, graph), [x.detach() for x in state]


def machine_code(graph: GraphModule, inputs: list[Tensor], options: dict[str, Any]) -> Callable:
    """What the compiler makes of a graph, without the layers of Python that it puts around that."""
    made: list[Any] = []

    def keep(inner: GraphModule, *rest: Any, **named: Any) -> Any:
        if ends(inner) != ends(graph):
            raise RuntimeError("the compiler has changed the graph's inputs or outputs")
        made.append(compile_fx_inner(inner, *rest, **named))
        return made[0]

    # A hit in the outer cache would pass `keep` by. The inner cache still saves compiling again.
    with torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        compile_fx(graph, inputs, inner_compile=keep, config_patches=options)
    return made[0].current_callable


def ends(module: GraphModule) -> tuple[int, int]:
    """The numbers of a graph's inputs and outputs."""
    outputs: Any = module.graph.output_node().args[0]
    return len(module.graph.find_nodes(op="placeholder")), len(outputs)
