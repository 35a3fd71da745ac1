"""The general ops and their gradients against PyTorch, on random values, ties, extremes and empty inputs."""

import math
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F
from program import PROGRAM
from safetensors.torch import load_file, save_file

INF = math.inf
SHAPES = [(7,), (3, 5), (2, 4, 3), (2, 1, 3000), (0,), (0, 3), (3, 0), (2, 0, 4)]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


def first_largest(x, dim, k):
    """torch.topk leaves the order of ties open, and ours is that of a stable sort."""
    values, indices = (
        part.narrow(dim, 0, k) for part in torch.sort(x, dim=dim, descending=True, stable=True)
    )
    torch.testing.assert_close(values, torch.topk(x, k, dim).values, rtol=0, atol=0, equal_nan=True)
    return values, indices


def clamped(x, low, high):
    """PyTorch 2.16 passes no gradient at a bound, as we do, but 2.11 passes it."""
    bound = torch.zeros((), requires_grad=True)
    bound.clamp(0, 1).backward()
    y = x.clamp(low, high)
    return y if bound.grad == 0 else torch.where((x == low) | (x == high), y.detach(), y)


def per_token(x, index):
    return F.cross_entropy(x.flatten(0, -2), index.flatten(), ignore_index=-1, reduction="none").view(
        index.shape
    )


def convolved(x, weight):
    padded = F.pad(x.mT, (weight.shape[1], 0))  # One more than is needed, since conv1d takes no empty result.
    return F.conv1d(padded, weight[:, None], groups=len(weight))[..., 1:].mT


def experts(x, weights, chosen, balance):
    """Every expert sees every token. The balancing loss is the last result, and joins the loss by a hook."""
    hidden = weights.shape[1] // 3
    router, gate, up, down = weights.split([1, hidden, hidden, hidden], 1)
    scores = x @ router[:, 0].T
    best, which = first_largest(scores, 1, chosen)
    probabilities = scores.softmax(1)
    gates = best.softmax(1) if chosen > 1 else probabilities.gather(1, which)
    each = (F.silu(x @ gate.mT) * (x @ up.mT)) @ down
    y = torch.einsum("ne,enc->nc", torch.zeros_like(scores).scatter(1, which, gates), each)
    shares = which.flatten().bincount(minlength=len(weights)).double() / max(which.numel(), 1)
    loss = (len(weights) * shares @ probabilities.sum(0) / max(len(x), 1)).reshape(1)
    loss.register_hook(lambda given: torch.full_like(given, balance))
    return torch.cat([y.flatten(), loss])


# Each takes x, y, the index and the op's two numbers.
REFERENCE = {
    "abs": lambda x, y, i, a, b: x.abs(),
    "sin": lambda x, y, i, a, b: x.sin(),
    "cos": lambda x, y, i, a, b: x.cos(),
    "pow": lambda x, y, i, a, b: x.pow(a),
    "clamp": lambda x, y, i, a, b: clamped(x, a, b),
    "log_sigmoid": lambda x, y, i, a, b: F.logsigmoid(x),
    "relu_squared": lambda x, y, i, a, b: x.relu().square(),
    "softmax": lambda x, y, i, a, b: x.softmax(a),
    "log_softmax": lambda x, y, i, a, b: x.log_softmax(a),
    "logsumexp": lambda x, y, i, a, b: x.logsumexp(a, bool(b)),
    "cross_entropy_per_token": lambda x, y, i, a, b: per_token(x, i),
    "gather": lambda x, y, i, a, b: x.gather(a, i),
    "index_select": lambda x, y, i, a, b: x.index_select(a, i),
    "index_add": lambda x, y, i, a, b: x.index_add(a, i, y),
    "max": lambda x, y, i, a, b: x.max(a, bool(b)).values,
    "argmax": lambda x, y, i, a, b: x.argmax(a, bool(b)),
    "min": lambda x, y, i, a, b: x.min(a, bool(b)).values,
    "argmin": lambda x, y, i, a, b: x.argmin(a, bool(b)),
    "sum": lambda x, y, i, a, b: x.sum(a, bool(b)),
    "cumsum": lambda x, y, i, a, b: x.cumsum(a),
    "sort": lambda x, y, i, a, b: x.sort(dim=a, descending=bool(b), stable=True).values,
    "argsort": lambda x, y, i, a, b: x.argsort(dim=a, descending=bool(b), stable=True),
    "maximum": lambda x, y, i, a, b: x.maximum(torch.tensor(a) if y is None else y),
    "minimum": lambda x, y, i, a, b: x.minimum(torch.tensor(a) if y is None else y),
    "pad": lambda x, y, i, a, b: F.pad(x, (0, 0) * (x.dim() - 1 - a % x.dim()) + (b, 1), value=2),
    "arithmetic": lambda x, y, i, a, b: (x * y - 3) // y + x % y - x,
    "causal_conv": lambda x, y, i, a, b: convolved(x, y),
    "grouped_linear": lambda x, y, i, a, b: torch.einsum("ri,roi->ro", x, y[i]),
    "map": lambda x, y, i, a, b: torch.where(x > 0, x * y.tanh(), y) + x.maximum(y),
    "experts": lambda x, y, i, a, b: experts(x, y, a, b),
    "topk": lambda x, y, i, a, b: first_largest(x, a, b)[0],
    "topk_indices": lambda x, y, i, a, b: first_largest(x, a, b)[1],
    **{op: lambda x, y, i, a, b, op=op: getattr(torch, op)(x, a if y is None else y) for op in COMPARISONS},
    "where": lambda x, y, i, a, b: torch.where(i, x, a if y is None else y),
    "stack": lambda x, y, i, a, b: torch.stack([x, y], a),
    "split_first": lambda x, y, i, a, b: x.split(b, a)[0],
    "split_last": lambda x, y, i, a, b: x.split(b, a)[-1],
    "squeeze": lambda x, y, i, a, b: x.squeeze(a),
    "unsqueeze": lambda x, y, i, a, b: x.unsqueeze(a),
}


def case(op, x, a=0, b=0, y=None, index=None, gradient=True, dy=None):
    return {"op": op, "x": x, "y": y, "index": index, "a": a, "b": b, "gradient": gradient, "dy": dy}


def resized(shape, dim, size):
    return [size if d == dim % len(shape) else old for d, old in enumerate(shape)]


def cases_along(x, dim, draw):
    size = x.shape[dim]
    yield from (case(op, x, dim) for op in ("softmax", "log_softmax", "unsqueeze"))
    yield from (
        case(op, x, dim, flag) for op in ("logsumexp", "sum", "sort", "argsort", "pad") for flag in (0, 1)
    )
    yield from (case(op, values, dim) for op in ("cumsum", "sort") for values in (x, (9 * x).int()))
    yield from (case(op, x, dim, 2) for op in ("split_first", "split_last"))
    yield from (
        case(op, x, dim, k) for op in ("topk", "topk_indices") for k in {0, min(size, 2), min(size, 9)}
    )
    yield case("stack", x, dim, y=draw(x.shape))
    yield case("squeeze", x.unsqueeze(dim), dim)
    if size > 0:
        yield from (case(op, x, dim, keep) for op in ("max", "argmax", "min", "argmin") for keep in (0, 1))
    for count in (0, 6) if size > 0 else (0,):  # Six indices repeat some.
        index = torch.randint(max(size, 1), (count,))
        yield case("index_select", x, dim, index=index)
        yield case("index_add", x, dim, y=draw(resized(x.shape, dim, count)), index=index)
        for others in (x.shape, [(old + 1) // 2 for old in x.shape]):
            yield case("gather", x, dim, index=torch.randint(max(size, 1), resized(others, dim, count)))


def cases_on(shape, draw):
    x, row = draw(shape), draw(shape[-1:])
    yield from (case(op, x) for op in ("abs", "sin", "cos", "log_sigmoid", "relu_squared"))
    yield from (case("pow", x, exponent) for exponent in (0, 1, 2, 3))
    yield from (case("pow", x.abs() + 0.5, exponent) for exponent in (-1, 0.5, 2.5))
    yield from (case("clamp", x, low, high) for low, high in ((-1, 1), (-INF, 0), (0.5, INF)))
    for op in COMPARISONS:
        yield from (case(op, x, y=row), case(op, x, 1), case(op, x.int(), y=row.int()), case(op, x.int(), -1))
    yield from (case(op, x, y=row) for op in ("maximum", "minimum", "map"))
    yield from (case(op, x, 1) for op in ("maximum", "minimum"))
    yield case("arithmetic", (99 * x).int(), y=(9 * row).int() | 1)
    if len(shape) == 3:
        yield from (case("causal_conv", x, y=draw((shape[2], taps))) for taps in (1, 3, 6))
    if len(shape) == 2:
        yield case(
            "grouped_linear", x, y=draw((4, 2, shape[1])), index=torch.randint(4, shape[:1]).sort().values
        )
    yield case("where", x, y=row, index=draw(shape) > 0)
    yield case("where", x, -INF, index=row > 0)
    if len(shape) > 1 and shape[-1] > 0:
        yield case("cross_entropy_per_token", x, index=torch.randint(-1, shape[-1], shape[:-1]))
    for dim in range(-1, len(shape)):
        yield from cases_along(x, dim, draw)


def extreme_cases():
    x = torch.tensor([[1, math.nan, INF, math.nan], [-INF] * 4, [INF, 0, INF, -INF], [-0.0, 0, -1, 0]])
    yield from (case(op, x, dim) for op in ("max", "argmax", "min", "argmin") for dim in (0, 1))
    yield from (case(op, x, dim, 4) for op in ("topk", "topk_indices") for dim in (0, 1))
    yield from (case(op, x, 1, down) for op in ("sort", "argsort") for down in (0, 1))
    yield from (case(op, x, y=x.T) for op in [*COMPARISONS, "maximum", "minimum"])
    yield from (case(op, x, -1, 1, gradient=False) for op in ("abs", "clamp", "relu_squared", "log_sigmoid"))
    yield case("logsumexp", x[1:], 1, gradient=False)
    far = torch.tensor([[-1e4, 0, 1e4], [-200, -INF, -201]])
    # A random dy could nearly cancel in so small a gradient, which the tolerance is a multiple of.
    yield from (case(op, far, 1, dy=torch.arange(6.0).view(2, 3) % 3) for op in ("softmax", "log_softmax"))
    yield case("logsumexp", far, 1)
    yield case("log_sigmoid", far[:1])
    yield case("gt", torch.tensor([2**24 + 1, 2**24], dtype=torch.int32), 2**24)


def run_driver(device, folder, tensors, metadata):
    save_file({name: x.detach().contiguous().clone() for name, x in tensors.items()}, folder / "in", metadata)
    subprocess.run(
        [PROGRAM.with_name("flashtape_parity_ops"), device, folder / "in", folder / "out"], check=True
    )
    return load_file(folder / "out")


def check(cases, device, folder):
    tensors, metadata, expected = {}, {}, {}
    for number, c in enumerate(cases):
        name = f"{number} {c['op']} {list(c['x'].shape)} {c['a']} {c['b']}"
        metadata[name] = f"{c['op']} {c['a']} {c['b']}"
        tensors |= {f"{name}/{key}": c[key] for key in ("x", "y", "index") if c[key] is not None}
        x, y = (
            t.double().requires_grad_() if t is not None and t.is_floating_point() else t
            for t in (c["x"], c["y"])
        )
        out = expected[f"{name}/out"] = REFERENCE[c["op"]](x, y, c["index"], c["a"], c["b"])
        if out.is_floating_point() and c["gradient"]:
            dy = tensors[f"{name}/dy"] = torch.randn(out.shape) if c["dy"] is None else c["dy"]
            out.backward(dy.double())
            expected |= {f"{name}/{key}": t.grad for key, t in (("x", x), ("y", y)) if t is not None}
    found = run_driver(device, folder, tensors, metadata)
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        ours = found[name].to(wanted.dtype)
        finite = wanted[wanted.isfinite()].abs() if wanted.is_floating_point() else torch.zeros(0)
        atol = 2e-6 * finite.max().item() if finite.numel() else 0
        torch.testing.assert_close(
            ours, wanted.detach(), rtol=0, atol=atol, equal_nan=True, msg=lambda m, name=name: f"{name}: {m}"
        )


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and shutil.which("nvidia-smi") is None:
        pytest.skip("there is no GPU")
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_random_values(shape, device, tmp_path):
    check(cases_on(shape, torch.randn), device, tmp_path)


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
def test_ties_and_boundaries(shape, device, tmp_path):
    check(cases_on(shape, lambda size: torch.randint(-1, 2, tuple(size)).float()), device, tmp_path)


def test_infinities_nan_and_large_values(device, tmp_path):
    check(extreme_cases(), device, tmp_path)


@pytest.mark.parametrize("chosen", [1, 2, 5])
def test_experts(chosen, device, tmp_path):
    x, weights = torch.randn(300, 24), torch.randn(5, 49, 24) / 4
    x[:, 0] = 1
    uneven, tied = weights.clone(), weights.clone()
    uneven[:, 0] /= 8
    uneven[1, 0, 0], uneven[3, 0, 0] = 2, -2
    best = (x @ uneven[:, 0].T).argsort(descending=True)
    assert (best[:, 0] == 1).all() and (best[:, -1] == 3).all()  # One expert gets every token, and one none.
    tied[:, 0] = 0
    cases = [case("experts", x, chosen, 0.5, y=w) for w in (weights, uneven, tied)]
    check([*cases, case("experts", x[:0], chosen, 0.5, y=weights)], device, tmp_path)


def test_uniform_has_the_distribution_of_torch(device, tmp_path):
    shapes = {"many": (200_000,), "none": (3, 0)}
    tensors = {f"{name}/x": torch.zeros(shape) for name, shape in shapes.items()}
    found = run_driver(device, tmp_path, tensors, dict.fromkeys(shapes, "uniform -2 3"))
    theirs = torch.empty(200_000).uniform_(-2, 3)
    assert (found["many/out"].sort().values - theirs.sort().values).abs().max() < 0.04
    assert found["none/out"].shape == (3, 0)
