"""Matrix products for compiled code on the CPU, through oneDNN where they are large.

torch gives them to MKL, which leaves AVX-512 unused on AMD processors and so runs at half of
oneDNN's speed. Both compute in float32. A call to oneDNN costs more, so small products stay where
they are, as do all products on a processor without AVX-512.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LARGE = 2**21  # Multiplications in a product.
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_large(a: Tensor, b: Tensor) -> bool:
    return a.dtype == torch.float32 and a.shape[-2] * a.shape[-1] * b.shape[-1] >= LARGE


def product(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 3:
        return torch.stack([product(*pair) for pair in zip(a, b)])
    return through_onednn(a, b)


@torch.library.custom_op("chalkrl::product", mutates_args=())
def through_onednn(a: Tensor, b: Tensor) -> Tensor:
    """The compiler must not look inside, as it takes oneDNN's weights for constants."""
    return torch.ops.mkldnn._linear_pointwise.default(a, b.T, None, "none", [], "")


through_onednn.register_fake(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))


def multiply(a: Tensor, b: Tensor) -> Any:
    return product(a, b) if is_large(a, b) else NotImplemented


def multiply_and_add(bias: Tensor, a: Tensor, b: Tensor) -> Any:
    return product(a, b) + bias if is_large(a, b) else NotImplemented


def replacements() -> dict[Any, Callable]:
    """What a record holds in place of each of torch's products."""
    aten = torch.ops.aten
    plain = dict.fromkeys([aten.mm.default, aten.bmm.default], multiply)
    biased = dict.fromkeys([aten.addmm.default, aten.baddbmm.default], multiply_and_add)
    return {**plain, **biased} if HAS_AVX512 else {}
