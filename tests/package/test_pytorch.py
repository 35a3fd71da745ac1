"""examples/pytorch, built against the package, computes what PyTorch's own attention does."""

import contextlib
import importlib
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
# Limits on the norm of the error over the norm of the result, against PyTorch in f64.
KINDS = [
    ("cpu", torch.float32, 2e-6),
    ("cpu", torch.float64, 1e-13),
    pytest.param("cuda", torch.bfloat16, 5e-3, marks=needs_gpu),
    pytest.param("cuda", torch.float16, 6e-4, marks=needs_gpu),
    pytest.param("cuda", torch.float32, 1e-5, marks=needs_gpu),
]


@pytest.fixture(scope="module")
def attention(build):
    folder = build(
        "examples/pytorch", "flashtape_attention", options=[f"-DPython_EXECUTABLE={sys.executable}"]
    )
    sys.path += [str(folder), str(Path(__file__).parents[2] / "examples/pytorch")]
    return importlib.import_module("fused_attention").attention


def reference(q, k, v, is_causal):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)


def results(function, inputs, d_o, is_causal):
    inputs = [x.detach().requires_grad_() for x in inputs]
    o = function(*inputs, is_causal=is_causal)
    return [o, *torch.autograd.grad(o, inputs, d_o)]


@contextlib.contextmanager
def busy_side_stream(device):
    """What is queued here starts late, so work on any other stream would read its inputs too soon."""
    if device == "cpu":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        yield
    torch.cuda.synchronize()


@pytest.mark.parametrize(("device", "dtype", "limit"), KINDS)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys", "kv_heads", "size"), [(512, 512, 4, 64), (77, 200, 2, 40)])
def test_outputs_and_gradients_agree(
    attention, device, dtype, limit, is_causal, queries, keys, kv_heads, size
):
    torch.manual_seed(0)
    shapes = [(4, queries), (kv_heads, keys), (kv_heads, keys), (4, queries)]
    drawn = [torch.randn(2, *shape, size, device=device, dtype=dtype) for shape in shapes]
    for _ in range(2):  # The first round loads kernels, which waits for the GPU.
        drawn = [-x for x in drawn]
        with busy_side_stream(device):
            *inputs, d_o = [-x for x in drawn]
            ours = results(attention, inputs, d_o, is_causal)
        theirs = results(reference, [x.double() for x in inputs], d_o.double(), is_causal)
        for got, wanted in zip(ours, theirs, strict=True):
            assert got.dtype == dtype and (got - wanted).norm() / wanted.norm() < limit


@pytest.mark.parametrize(("device", "dtype", "limit"), KINDS)
def test_views_of_one_tensor_and_a_broadcast_gradient(attention, device, dtype, limit):
    torch.manual_seed(1)
    qkv = torch.randn(2, 130, 3, 4, 33, device=device, dtype=dtype, requires_grad=True)

    def gradient(function, x):
        return torch.autograd.grad(function(*x[..., 1:].permute(2, 0, 3, 1, 4), is_causal=True).sum(), x)[0]

    wanted = gradient(reference, qkv.double())
    assert (gradient(attention, qkv) - wanted).norm() / wanted.norm() < limit


def test_autocast_and_a_pending_negation_count(attention):
    x = torch.randn(1, 2, 8, 16)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg() and torch.equal(attention(x, x, negated), -attention(x, x, x))
    with torch.autocast("cpu"):
        assert attention(x, x, x.bfloat16()).dtype == torch.bfloat16


def test_misuse_is_refused_with_its_cause(attention):
    x = torch.randn(1, 2, 8, 16, requires_grad=True)
    with pytest.raises(RuntimeError, match="got 64-bit integers"):
        attention(x.long(), x.long(), x.long())
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(attention(x, x, x).sum(), x, create_graph=True)
