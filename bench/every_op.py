#!/usr/bin/env python3
"""Times every op, forward and backward, on seeded random shapes and strides, against eager PyTorch and the
op's floor. It lists the worst first.

The floor is the time of a copy that moves the bytes which the op must move, or if that is longer, of its
arithmetic at the rate of a large matrix product. Both sides get a contiguous gradient, and may return views.
"""

import argparse
import math
import random
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import geometric_mean, median
from subprocess import PIPE
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from wide import DEVICE, GPU, median_ms

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "i32": torch.int32, "bool": torch.bool}


@dataclass
class Input:
    shape: list[int]
    dtype: str
    order: list[int] = field(default_factory=list)  # each dimension's place in memory; by default, its own
    gap: int = 0  # unused elements after each innermost run
    bound: int = 0  # if it is not 0, the values are integers under it
    kind: str = "any"  # or "positive", or "sorted"
    is_index: bool = False  # PyTorch's are 64-bit

    def stored(self) -> tuple[list[int], int, list[int]]:
        order = self.order or list(range(len(self.shape)))
        sizes = [self.shape[order.index(place)] for place in range(len(order))]
        return [*sizes[:-1], sizes[-1] + self.gap], sizes[-1], order

    def line(self) -> str:
        sizes, kept, order = self.stored()
        return " ".join(map(str, [self.dtype, self.kind, self.bound, kept, len(sizes), *sizes, *order]))

    def tensor(self) -> Tensor:
        sizes, kept, order = self.stored()
        x = (
            torch.randint(self.bound, sizes, device=DEVICE)
            if self.bound
            else torch.randn(sizes, device=DEVICE)
        )
        x = x.abs() + 1 if self.kind == "positive" else x.sort().values if self.kind == "sorted" else x
        x = x.to(torch.int64 if self.is_index else DTYPES[self.dtype])[..., :kept].permute(order)
        return x.requires_grad_(x.is_floating_point())

    def bytes(self) -> int:
        return math.prod(self.shape) * int(DTYPES[self.dtype].itemsize)

    def __str__(self) -> str:
        order = "" if self.order == sorted(self.order) else "/" + "".join(map(str, self.order))
        return "x".join(map(str, self.shape)) + order + (f"+{self.gap}" if self.gap else "")


@dataclass
class Case:
    inputs: list[Input]
    peer: Callable[..., Tensor]
    a: float = 0
    b: float = 0
    # How often the inputs and the result must cross memory. By default, backward reads the inputs again.
    passes: tuple[float, float] = (3, 2)
    flops: float = 0  # of the forward pass, which backward doubles


class Dice(random.Random):
    """Draws one case. Its main tensor has 4 to 128 MB, or on the CPU, to 32 MB."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self.dtype = self.choice(["bf16", "bf16", "f32"]) if GPU else "f32"
        self.elements: int = self.spread(4 << 20, (128 if GPU else 32) << 20) // DTYPES[self.dtype].itemsize
        self.unit = self.choice([1, 8, 64])

    def spread(self, low: int, high: int) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(max(low, high)))))

    def size(self, low: int, high: int) -> int:
        size = self.spread(low, high)
        return size if size < self.unit else size // self.unit * self.unit

    def fill(self, *sizes: int) -> int:
        """The size that gives the main tensor its elements."""
        return max(2, math.ceil(self.elements / math.prod(sizes)))

    def plain(self, *shape: int) -> Input:
        return Input(list(shape), self.dtype)

    def strided(self, *shape: int) -> Input:
        """Half are contiguous, a quarter are permuted, and a quarter are slices."""
        x, layout = self.plain(*shape), self.randrange(4)
        if layout == 2:
            x.order = self.sample(range(len(shape)), len(shape))
        return replace(x, gap=self.size(1, shape[-1])) if layout == 3 else x

    def tensor(self) -> Input:
        rank = self.choice([2, 2, 3, 3, 4])
        sizes = [self.size(4, {2: 65536, 3: 1024, 4: 128}[rank]) for _ in range(rank - 1)]
        sizes.insert(self.randrange(rank - 1), self.fill(*sizes))
        return self.strided(*sizes)

    def partner(self, x: Input) -> Input:
        """Laid out like x, or in a way of its own, or broadcast along some dimensions."""
        some = [1 if self.random() < 0.5 else size for size in x.shape]
        return self.choice([x, self.strided(*x.shape), self.plain(*some), self.plain(*some)])

    def index(self, bound: int, *shape: int) -> Input:
        return Input(list(shape), "i32", bound=bound, is_index=True)


def with_size(shape: list[int], dim: int, size: int) -> list[int]:
    return [*shape[:dim], size, *shape[dim + 1 :]]


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def gated(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: (lambda gate, up: activation(gate) * up)(*x.chunk(2, -1))


ACTIVATIONS = {"gelu": gelu, "gelu_erf": F.gelu, "relu_squared": lambda x: x.relu().square()}
GATES = {"swiglu": gated(F.silu), "geglu": gated(gelu)}
ONE_WAY, LINEAR = (1, 1), (2, 2)  # for ops whose gradient is none or a view, and for those that save nothing


def elementwise(d: Dice) -> dict[str, Case]:
    x = d.tensor()
    y, positive = d.partner(x), replace(x, kind="positive")
    divisor, exponent = replace(y, kind="positive"), d.choice([2, 3, 0.5, -1, 1.7])
    whole = [replace(t, dtype="i32", bound=1000) for t in (x, divisor)]
    even = d.strided(*x.shape[:-1], x.shape[-1] + x.shape[-1] % 2)
    other = torch.bfloat16 if d.dtype == "f32" else torch.float32
    same = {name: getattr(torch, name) for name in ("exp", "abs", "sin", "cos", "tanh", "sigmoid", "relu")}
    same |= ACTIVATIONS | {"silu": F.silu, "log_sigmoid": F.logsigmoid, "clamp": lambda x: x.clamp(-1, 1)}
    return {
        **{name: Case([x], peer) for name, peer in same.items()},
        **{name: Case([even], peer) for name, peer in GATES.items()},
        "log": Case([positive], torch.log),
        "sqrt": Case([positive], torch.sqrt),
        "pow": Case([positive], lambda x: x**exponent, exponent),
        "times_number": Case([x], lambda x: 1.5 * x, passes=LINEAR),
        "dropout": Case([x], lambda x: F.dropout(x, 0.1), passes=LINEAR),
        "cast": Case([x], lambda x: x.to(other), passes=LINEAR),
        "add": Case([x, y], torch.add, passes=ONE_WAY),
        "subtract": Case([x, y], torch.sub, passes=ONE_WAY),
        "multiply": Case([x, y], torch.mul),
        "divide": Case([x, divisor], torch.div),
        "add_i32": Case(whole, torch.add, passes=ONE_WAY),
        "divide_i32": Case(whole, torch.floor_divide, passes=ONE_WAY),
        "maximum": Case([x, y], torch.maximum),
        "minimum": Case([x, y], torch.minimum),
        "less": Case([x, y], torch.lt, passes=ONE_WAY),
        "equal": Case([x, y], torch.eq, passes=ONE_WAY),
        "where": Case(
            [x, y, replace(d.partner(x), dtype="bool", bound=2)], lambda x, y, c: x.where(c, y), passes=LINEAR
        ),
        "map": Case([x, y], lambda x, y: x * y.tanh() + 1),
        "mean_squared_error": Case([x, d.strided(*x.shape)], F.mse_loss),
        "add_gated": Case(
            [x, d.strided(*x.shape), d.plain(*x.shape[:-1], 1)], lambda x, y, g: x + g * y, passes=(2, 2)
        ),
    }


def along_a_dimension(d: Dice) -> dict[str, Case]:
    x = d.tensor()
    dim = d.randrange(len(x.shape))
    size = x.shape[dim]
    few, count = d.spread(1, size // 2), d.spread(max(1, size // 16), 2 * size)
    picked, index = with_size(x.shape, dim, count), d.index(size, count)
    order = list(range(len(x.shape)))
    order.append(order.pop(d.randrange(len(order) - 1)))

    def case(peer: Callable[..., Tensor], passes: tuple[float, float], *more: Input, b: int = 0) -> Case:
        return Case([x, *more], peer, dim, b, passes)

    return {
        "contiguous": Case([replace(x, order=order)], Tensor.contiguous, passes=ONE_WAY),
        "sum_all": case(torch.sum, ONE_WAY),
        "sum": case(lambda x: x.sum(dim), ONE_WAY),
        "mean": case(lambda x: x.mean(dim), ONE_WAY),
        "max": case(lambda x: x.max(dim).values, LINEAR),
        "min": case(lambda x: x.min(dim).values, LINEAR),
        "argmax": case(lambda x: x.argmax(dim), ONE_WAY),
        "argmin": case(lambda x: x.argmin(dim), ONE_WAY),
        "cumsum": case(lambda x: x.cumsum(dim), LINEAR),
        "softmax": case(lambda x: x.softmax(dim), (3, 2)),
        "log_softmax": case(lambda x: x.log_softmax(dim), (3, 2)),
        "logsumexp": case(lambda x: x.logsumexp(dim), (3, 2)),
        "sort": case(lambda x: x.sort(dim=dim, stable=True).values, LINEAR),
        "argsort": case(lambda x: x.argsort(dim=dim, stable=True), ONE_WAY),
        "topk": case(lambda x: x.topk(few, dim).values, LINEAR, b=few),
        "concat": case(lambda *parts: torch.cat(parts, dim), ONE_WAY, d.strided(*picked)),
        "stack": case(lambda *parts: torch.stack(parts, dim), ONE_WAY, x),
        "slice": case(lambda x: x.narrow(dim, 0, few), ONE_WAY, b=few),
        "split": case(lambda x: torch.add(*x.split(size // 2, dim)[:2]), LINEAR, b=size // 2),
        "pad": case(lambda x: F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (few, 1)), ONE_WAY, b=few),
        "gather": case(lambda x, i: x.gather(dim, i), (1, 3), d.index(size, *picked)),
        "index_select": case(lambda x, i: x.index_select(dim, i), (1, 3), index),
        "index_add": case(lambda x, i, y: x.index_add(dim, i, y), (1.5, 1), index, d.strided(*picked)),
    }


def grouped(x: Tensor, weight: Tensor, groups: Tensor) -> Tensor:
    ends = torch.searchsorted(groups, torch.arange(len(weight), device=DEVICE), right=True)
    if x.dtype == torch.bfloat16 and x.is_contiguous() and (weight.shape[1] | weight.shape[2]) % 8 == 0:
        return torch._grouped_mm(x, weight.mT, ends.int())
    return torch.cat([F.linear(rows, w) for rows, w in zip(x.tensor_split(ends[:-1].tolist()), weight)])


def rotated(x: Tensor, table: Tensor) -> Tensor:
    (a, b), (cos, sin) = x.chunk(2, -1), table[:, None].to(x.dtype).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def layers(d: Dice) -> dict[str, Case]:
    width = d.size(64, 4096 if GPU else 1024)
    out = d.size(64, min(16 * width, 4096 if GPU else 1024))
    classes, taps, groups = d.size(10, 65536), d.randint(2, 7), d.spread(2, 32)
    rows, batch, length, head = (
        d.fill(width),
        d.spread(1, 16),
        d.size(64, 2048 if GPU else 512),
        d.choice([32, 64, 128]),
    )
    x, vector, weight = d.strided(rows, width), d.plain(width), d.plain(out, width)
    logits = [d.strided(d.fill(classes), classes), d.index(classes, d.fill(classes))]
    heads, flops = d.strided(d.fill(length, 4, head), length, 4, head), 2.0 * rows * width * out
    sequences = d.strided(batch, d.fill(batch, width), width)

    def product(peer: Callable[..., Tensor], *more: Input, times: float = 1) -> Case:
        return Case([x, *more], peer, flops=times * flops)

    def mlp(activation: Callable[[Tensor], Tensor], wider: int) -> Case:
        weights = d.plain(wider * out, width), d.plain(wider * out), d.plain(width, out), vector
        return product(
            lambda x, u, a, w, b: F.linear(activation(F.linear(x, u, a)), w, b), *weights, times=1 + wider
        )

    def convolved(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        return F.conv1d(x.mT, w[:, None], b, padding=taps - 1, groups=width)[..., : x.shape[1]].mT

    def attended(*parts: Tensor) -> Tensor:
        if any(stride % 8 for stride in parts[0].stride()[:-1]):  # PyTorch has no kernel for these.
            parts = tuple(x.contiguous() for x in parts)
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in parts), is_causal=True).transpose(
            1, 2
        )

    return {
        "embedding": Case(
            [d.plain(classes, width), d.index(classes, rows)], lambda w, i: F.embedding(i, w), passes=(1, 2)
        ),
        "layer_norm": Case([x, vector, vector], lambda x, w, b: F.layer_norm(x, (width,), w, b)),
        "rms_norm": Case([x, vector], lambda x, w: F.rms_norm(x, (width,), w, 1e-5)),
        "causal_conv": Case([sequences, d.plain(width, taps), vector], convolved),
        "rotate": Case(
            [heads, Input([length, head], "f32")], lambda x, t: rotated(x, t.detach()), passes=LINEAR
        ),
        "cross_entropy": Case(logits, F.cross_entropy),
        "cross_entropy_per_token": Case(logits, lambda x, t: F.cross_entropy(x, t, reduction="none")),
        "matmul": Case([sequences, d.strided(batch, width, out)], torch.matmul, flops=flops),
        "linear": product(F.linear, weight, d.plain(out)),
        "low_rank_linear": product(
            lambda x, w, a, b: F.linear(x, w) + F.linear(F.linear(x, a), b),
            weight,
            d.plain(16, width),
            d.plain(out, 16),
        ),
        "grouped_linear": product(
            grouped, d.plain(groups, out, width), replace(d.index(groups, rows), kind="sorted")
        ),
        "linear_cross_entropy": product(
            lambda x, w, t: F.cross_entropy(F.linear(x, w), t), weight, d.index(out, rows)
        ),
        **{
            f"{name}_mlp": mlp(activation, 1 + (name in GATES))
            for name, activation in (ACTIVATIONS | GATES).items()
        },
        "attention": Case([heads] * 3, attended, flops=2.0 * math.prod(heads.shape) * length),
    }


def time_peer(case: Case, burst: int) -> tuple[float, float]:
    """PyTorch's milliseconds, and the bytes that the op must move."""
    inputs = [x.tensor() for x in case.inputs]
    result = case.peer(*inputs)
    gradient, trained = (
        torch.randn(result.shape, device=DEVICE).to(result.dtype),
        [x for x in inputs if x.requires_grad],
    )

    def both_ways() -> None:
        if (y := case.peer(*inputs)).requires_grad:
            torch.autograd.grad(y, trained, gradient, allow_unused=True)

    result_bytes = result.numel() * min(4, result.element_size())
    moved = case.passes[0] * sum(x.bytes() for x in case.inputs) + case.passes[1] * result_bytes
    return median_ms(both_ways, burst), moved


@cache
def product_rate(dtype: str) -> float:
    """Operations in a millisecond."""
    x = torch.randn((4096 if GPU else 1024,) * 2, dtype=DTYPES[dtype], device=DEVICE)
    return 2 * len(x) ** 3 / median_ms(lambda: x @ x)


class Result(NamedTuple):
    ratio: float  # PyTorch's time over ours
    distance: float  # our time over the floor
    ms: float
    case: str


def compare(program: subprocess.Popen[str], name: str, dice: Dice, case: Case, turns: int) -> Result:
    pause = 0 if GPU else 0.02  # until the other side's threads have stopped spinning
    ours = theirs = math.inf
    assert program.stdin and program.stdout
    for _ in range(turns):
        burst = 5 if GPU else math.ceil(4 / max(ours, theirs)) or 1  # The CPU's last cache warms slowly.
        time.sleep(pause)
        print(burst, name, case.a, case.b, *(x.line() for x in case.inputs), file=program.stdin, flush=True)
        ours = min(ours, float(program.stdout.readline()))
        time.sleep(pause)
        ms, moved = time_peer(case, burst)
        theirs = min(theirs, ms)
    source, copy = torch.ones(2, int(moved) // 8, device=DEVICE)
    floor = max(median_ms(lambda: copy.copy_(source), burst), 3 * case.flops / product_rate(dice.dtype))
    numbers = f" ({case.a:g}, {case.b:g})" if case.a or case.b else ""
    inputs = ", ".join(map(str, case.inputs))
    return Result(theirs / ours, ours / floor, ours, f"{name}{numbers} {case.inputs[0].dtype} {inputs}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/bench/every_op", help="from the CMake target every_op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=200, help="the ops take turns")
    parser.add_argument("--ops", nargs="*", help="only these")
    parser.add_argument(
        "--turns", type=int, default=1 if GPU else 3, help="of each side; its best one counts"
    )
    parser.add_argument("--show", type=int, default=10, help="how many of the worst")
    options = parser.parse_args()
    torch.set_default_device(None)  # A default would slow each of PyTorch's calls.

    families = {name: f for f in (elementwise, along_a_dimension, layers) for name in f(Dice(""))}
    names, results = options.ops or list(families), []
    if unknown := set(names) - set(families):
        parser.error(f"there is no op {min(unknown)}; the ops are {' '.join(families)}")
    with subprocess.Popen([options.program, DEVICE], stdin=PIPE, stdout=PIPE, text=True) as program:
        for number in range(options.cases):
            name = names[number % len(names)]
            dice = Dice(f"{options.seed} {name} {number // len(names)}")
            results.append(compare(program, name, dice, families[name](dice)[name], options.turns))

    print("In a case, a slash gives the order in memory, and a plus the gap between rows.")
    print("PyTorch / ours  ours / floor      ms  case")
    for r in sorted(results)[: options.show]:
        print(f"{r.ratio:14.2f} {r.distance:13.2f} {r.ms:7.3f}  {r.case}")
    mean, slow = geometric_mean(r.ratio for r in results), sum(r.ratio < 0.8 for r in results)
    print(f"{len(results)} cases: the geometric mean is {mean:.2f} times PyTorch, and {slow} are under 0.8.")
    middle, near = median(r.distance for r in results), sum(r.distance <= 1.25 for r in results)
    print(f"The median is {middle:.2f} times the floor, and {near} are within 1.25 times.")


if __name__ == "__main__":
    main()
