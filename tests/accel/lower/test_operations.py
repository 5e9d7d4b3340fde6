"""Every operation in the table against PyTorch, over seeded shapes, strides, broadcasting, dtypes and odd values."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from canter.accel import Accelerator
from canter.accel.lower.decompositions import DECOMPOSED
from canter.accel.lower.operations import RULES
from canter.accel.nesting import Nest
from canter.accel.trace.draws import checked
from canter.accel.trace.tracer import Tracer
from canter.core.marks import tensor_only

pytestmark = pytest.mark.filterwarnings("error::canter.core.errors.CanterWarning")

FLOATS = [torch.float32, torch.float32, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.uint8, torch.int16, torch.int8]
NUMBERS = FLOATS + INTEGERS[:3]
ANY = [*NUMBERS, torch.bool]
ROUNDS = 3  # Of each case, with other shapes, strides and dtypes.
SLOW_TO_BUILD = ["pooling", "norms", "attention", "images", "decomposed"]


class Source:
    """Makes random operands. `fill` gives them new values, so that one build is tried on several."""

    def __init__(self, seed):
        self.rng, self.generator, self.made = random.Random(seed), torch.Generator().manual_seed(seed), []

    def shape(self, least=0):
        return [self.rng.choice([1, 2, 3, 5, 8, 19]) for _ in range(self.rng.randint(least, 3))]

    def tensor(self, shape, dtypes=(torch.float32,), values=None):
        """Permuted, with gaps, or expanded, at an odd offset."""
        order = self.rng.sample(range(len(shape)), len(shape)) if self.rng.random() < 0.4 else range(len(shape))
        strides, span = [0] * len(shape), 1
        for axis in reversed(order):
            strides[axis] = span * self.rng.choice([1, 1, 1, 1, 1, 2, 0])
            span = max(span, strides[axis] * shape[axis])
        memory = torch.empty(span + 1, dtype=self.rng.choice(dtypes))
        self.made.append((memory, values))
        return memory.as_strided(shape, strides, 1)

    def broadcast(self, count, dtypes, values=None):
        shape = self.shape()
        others = [
            [size if self.rng.random() < 0.7 else 1 for size in shape[self.rng.randint(0, 1) :]] for _ in range(count)
        ]
        return [self.tensor(shape, dtypes), *(self.tensor(other, dtypes, values) for other in others[1:])]

    def index(self, shape, size, least=0):
        return self.tensor(shape, [torch.int64], range(least, size))

    def fill(self, style):
        for memory, values in self.made:
            numbers = 2 * torch.randn(memory.shape, generator=self.generator)
            if values is not None:
                numbers = torch.tensor(self.rng.choices(values, k=len(memory)))
            elif not memory.is_floating_point():
                numbers = numbers > 0 if memory.dtype == torch.bool else (3 * numbers).long()
            elif style == "ties":
                numbers = numbers.round() / 2
            elif style == "odd":
                odd = torch.tensor(self.rng.choices([math.nan, math.inf, -math.inf, 0.0], k=len(memory)))
                numbers = torch.where(torch.rand(memory.shape, generator=self.generator) < 0.1, odd, numbers)
            memory.copy_(numbers)


def with_gradients(function):
    def both(*args):
        args = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
        result = function(*args)
        weights = (torch.arange(result.numel(), dtype=result.dtype) % 7 / 2 - 1).view(result.shape)
        return result, torch.autograd.grad(result, [arg for arg in args if arg.requires_grad], weights)

    return both


def pointwise(function, count=1, dtypes=FLOATS, values=None):
    return lambda s: (function, s.broadcast(count, dtypes, values))


def smooth(function, count=1):
    return lambda s: (with_gradients(function), s.broadcast(count, [s.rng.choice(FLOATS)]))


def along(function, dtypes=FLOATS):
    def case(s):
        x = s.tensor(s.shape(least=1), dtypes)
        dim = s.rng.randrange(-x.ndim, x.ndim)
        return (with_gradients(lambda x: function(x, dim)) if dtypes is FLOATS else lambda x: function(x, dim)), [x]

    return case


def reduction(function, dtypes=FLOATS):
    def case(s):
        x = s.tensor(s.shape(least=1), dtypes)
        dims, keep = s.rng.sample(range(x.ndim), s.rng.randint(1, x.ndim)), s.rng.random() < 0.5
        return lambda x: function(x, dim=dims, keepdim=keep), [x]

    return case


def shaped(function, *shapes, dtype=torch.float32):
    """Each letter of a shape is a size: a capital one too large for plain loops."""

    def case(s):
        sizes = {c: s.rng.choice([17, 24, 40] if c.isupper() else [1, 2, 5, 9]) for c in "".join(shapes)} | {"1": 1}
        return with_gradients(function), [s.tensor([sizes[c] for c in shape], [dtype]) for shape in shapes]

    return case


def convolved(s):
    """Windows that overlap, touch or leave gaps, on whole numbers, so that every order of summing gives the same."""
    count, inputs, outputs, tall, wide = (
        s.rng.choice(sizes) for sizes in [(1, 3), (1, 3, 20), (5, 33), *[(1, 2, 4)] * 2]
    )
    options = {"stride": [s.rng.randint(1, 3) for _ in "yx"], "padding": [s.rng.randint(0, 2) for _ in "yx"]}
    shapes = [[count, inputs, 9, 7], [outputs, inputs, tall, wide], [outputs]][: s.rng.randint(2, 3)]
    convolve = with_gradients(lambda *args: F.conv2d(*args, **options))
    return convolve, [s.tensor(shape, values=range(-3, 4)) for shape in shapes]


def image(s, dtypes=FLOATS):
    return s.tensor([*s.rng.choice([[2], [2], []]), s.rng.choice([1, 20]), 9, 7], dtypes)


def windows(s):
    size, stride, padding = ([s.rng.randint(*bounds) for _ in "yx"] for bounds in [(2, 3), (1, 3), (0, 1)])
    return {"kernel_size": size, "stride": stride, "padding": padding, "ceil_mode": s.rng.random() < 0.5}


def with_indices(pool, **options):
    return lambda x: (pool(x, return_indices=True, **options), with_gradients(lambda x: pool(x, **options))(x))


def averaged(s):
    options = windows(s) | s.rng.choice([{}, {"count_include_pad": False}, {"divisor_override": 5}])
    return with_gradients(lambda x: F.avg_pool2d(x, **options)), [image(s)]


def adapted(s):
    """Windows of unequal sizes, and more windows than pixels."""
    size = [s.rng.choice([2, 3, 4, 11]) for _ in "yx"]
    largest, mean = with_indices(F.adaptive_max_pool2d, output_size=size), with_gradients(nn.AdaptiveAvgPool2d(size))
    return lambda x: (largest(x), mean(x)), [image(s)]


def spread(x):
    """Equal values would leave a norm to divide their rounding by the root of `eps`."""
    return x + torch.arange(x.numel(), dtype=x.dtype).view(x.shape) % 11


def batch_normalized(training, affine=True, tracks=True):
    def case(s):
        def normalize(x, mean, variance, *weights):
            moved = [mean.clone(), variance.clone()] if tracks else [None, None]
            layer = with_gradients(lambda x, *weights: F.batch_norm(spread(x), *moved, *weights, training=training))
            return layer(x, *weights), moved

        dtypes = [s.rng.choice(FLOATS)]
        vectors = [s.tensor([5], dtypes, values=[0.5, 1, 3]) for _ in range(4 if affine else 2)]
        return normalize, [s.tensor([4, 5, *s.shape()[:2]], dtypes), *vectors]

    return case


def group_normalized(s):
    groups, x = s.rng.choice([1, 2, 3]), s.tensor([3, 12, *s.shape()[:2]])
    weights = [s.tensor([12], values=[-1, 0.5, 2]) for _ in range(s.rng.choice([0, 2]))]
    return with_gradients(lambda x, *weights: F.group_norm(spread(x), groups, *weights)), [x, *weights]


def attended(mask=None, shares_keys=False, **options):
    """The values are finite: what a masked NaN spoils depends on the blocks of PyTorch's kernel."""

    def case(s):
        def attend(query, key, value, *mask):
            def fused(*tensors):
                return F.scaled_dot_product_attention(*map(torch.Tensor.contiguous, tensors), *mask, **options)

            return with_gradients(fused)(query, key, value)

        queries, keys, width = (s.rng.choice(sizes) for sizes in [(1, 5, 20), (3, 20), (4, 16)])
        dtypes, levels = [s.rng.choice(FLOATS)], [-1.5, -0.5, 0, 0.25, 1]
        shapes = [2, 4, queries, width], *[[2, 2 if shares_keys else 4, keys, width]] * 2
        tensors = [s.tensor(shape, dtypes, levels) for shape in shapes]
        masks = {
            "padding": lambda: s.tensor([2, 1, 1, keys], [torch.bool]),
            "pairs": lambda: s.tensor([queries, keys], [torch.bool], [False, False, True]),  # Some rows see nothing.
            "bias": lambda: s.tensor([1, 4, queries, keys], dtypes, [-math.inf, -1.0, 0.0, 2.0]),
        }
        return attend, [*tensors, *([masks[mask]()] if mask else [])]

    return case


def padded(mode, axes):
    def case(s):
        margins = [s.rng.randint(0, 4) for _ in range(2 * axes)]
        return with_gradients(lambda x: F.pad(x, margins, mode)), [s.tensor([2, 3, 6, 5][-2 - axes :], FLOATS)]

    return case


def sampled(**options):
    """Points inside and outside the image, and none on a pixel's centre, where the slope jumps."""

    def case(s):
        grid = s.tensor([2, 4, 6, 2], values=[-1.7, -1.03, -0.93, -0.41, 0.07, 0.63, 0.97, 1.11])
        x = s.tensor([2, 3, 9, 7], values=range(-3, 4))
        return with_gradients(lambda x, grid: F.grid_sample(x, grid, **options)), [x, grid]

    return case


def loss(function, **options):
    def case(s):
        shape, how = s.shape(), s.rng.choice(["none", "mean", "sum"])
        return with_gradients(lambda x, y: function(x, y, reduction=how, **options)), [s.tensor(shape) for _ in "xy"]

    return case


def indexed(function, least=0):
    """`function(x, dim, index, values)`, with an index and values of the same rank as x."""

    def case(s):
        shape = s.shape(least=1)
        dim = s.rng.randrange(len(shape))
        picks = [s.rng.randint(1, 9 if axis == dim else size) for axis, size in enumerate(shape)]
        args = [s.tensor(shape), s.index(picks, shape[dim], least * shape[dim]), s.tensor(picks)]
        return lambda x, index, values: function(x, dim, index, values), args

    return case


def advanced(function):
    """`function(x, i, j)`, with two indices that broadcast and may be negative."""
    return lambda s: (with_gradients(function), [s.tensor([4, 5, 4]), s.index([3, 1], 4, -4), s.index([6], 4, -4)])


def writes_to_parts(x, y):
    x = x.clone()
    x[..., ::2] += 1
    x[..., 1::2].mul_(2).neg_()
    x[..., :1] = x[..., -1:] + y.sum()
    return x


def castable(y, like):
    """What NaN and infinity become as integers depends on the processor."""
    return y.nan_to_num(0, 0, 0) if y.is_floating_point() and not like.is_floating_point() else y


def made_from_nothing(x):
    return (
        (torch.zeros(3), torch.zeros_like(x), x.new_zeros(2), x.clone().zero_()),
        (torch.ones(2, 3), torch.ones_like(x), x.new_ones(()), torch.eye(3, 5), torch.scalar_tensor(-math.inf)),
        (torch.full((3,), 2**40), torch.full_like(x, 7), x.new_full((2,), 1), x.clone().fill_(x.flatten()[0])),
        (torch.arange(5), torch.arange(9, -3, -2), torch.arange(0.5, 3, 0.3), torch.linspace(-10, 10, 51)),
        (torch.empty(3).fill_(1), torch.empty_like(x).fill_(1), torch.empty_strided((2, 3), (1, 2)).fill_(1)),
        (x.new_empty(2).fill_(1), x.new_empty_strided((2,), (1,)).fill_(1), torch.zeros(0, 2)),
    )


NONZERO = [-7, -2, -1, 1, 3, 10]
GROUPS = {
    "functions": [
        *map(smooth, [torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal]),
        *map(smooth, [torch.cos, torch.sin, torch.atan, torch.atanh, torch.erf, torch.abs]),
        *(smooth(lambda x, n=n: x**n) for n in [0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7]),
        pointwise(lambda x, y: (0.9**x, x**y), 2),
        pointwise(lambda x: (x.floor(), x.ceil(), x.round(), x.trunc(), x.sign(), x.abs(), -x), dtypes=NUMBERS),
        pointwise(lambda x: (x.nan_to_num(), x.nan_to_num(1, 2, 3), x.isnan(), x.isinf(), x.isfinite())),
        pointwise(lambda x: (x.exp(), x.sqrt(), x**2, x / 2), dtypes=INTEGERS),
    ],
    "activations": [
        *map(smooth, [torch.tanh, torch.sigmoid, F.relu, F.elu, F.selu, F.silu, F.mish, F.softplus, F.logsigmoid]),
        *map(smooth, [F.gelu, lambda x: F.gelu(x, approximate="tanh"), lambda x: F.softplus(x, 2, 3)]),
        *map(
            smooth,
            [
                lambda x: F.leaky_relu(x, 0.2),
                lambda x: F.hardtanh(x.nan_to_num()),
                lambda x: F.elu(x.nan_to_num(), 0.5, inplace=True),
            ],
        ),
    ],
    "arithmetic": [
        pointwise(lambda x, y: (x + y, x * y, x / y, torch.maximum(x, y), torch.minimum(x, y)), 2, ANY),
        pointwise(lambda x, y: (x - y, x.add(y, alpha=2), x.sub(y, alpha=3), 1 - x, x * 0.5), 2, NUMBERS),
        pointwise(lambda x, y, z: (x.addcmul(y, z, value=0.3), x.addcdiv(y, z, value=-2)), 3),
        pointwise(lambda x, y, z: (x.lerp(y, z), x.lerp(y, 0.005), x.clone().lerp_(y, 0.9)), 3, [torch.float32]),
        pointwise(lambda x, y, z: (x.clamp(y, z), x.clamp(-1, 0.5), x.clamp(max=y), x.clamp_min(0), x.clamp_max(1)), 3),
        pointwise(lambda x, y: (x // y, x % y, x.div(y, rounding_mode="trunc"), x // 3, x % 4), 2, NUMBERS, NONZERO),
        pointwise(lambda x, y: (x.div(y, rounding_mode="floor"), x % -2), 2, [torch.int64], NONZERO),
        pointwise(lambda x, y: (x == y, x != y, x < y, x <= y, x > y, x >= y, x > 0.5), 2, ANY),
        pointwise(lambda x, y: (x.logical_and(y), x.logical_or(y), x.logical_xor(y), x.logical_not()), 2, ANY),
        pointwise(lambda x, y: (x & y, x | y, x ^ y, ~x), 2, [*INTEGERS[:3], torch.bool, torch.bool]),
        pointwise(lambda x, y, z: (torch.where(z > 0, x, y), x.float().masked_fill(z < 0, -1e8)), 3, ANY),
        pointwise(lambda x: [x.to(dtype) for dtype in ANY], dtypes=[*INTEGERS, torch.bool]),
        pointwise(lambda x: [x.bool(), x.double(), *(x.nan_to_num(0, 0, 0).to(dtype) for dtype in INTEGERS)]),
        loss(F.mse_loss),
        loss(F.huber_loss, delta=0.5),
        loss(F.smooth_l1_loss, beta=2.0),
    ],
    "reductions": [
        *(reduction(function, ANY) for function in [torch.sum, torch.amax, torch.amin, torch.any, torch.all]),
        *map(reduction, [torch.mean, torch.var, torch.std, torch.logsumexp, torch.linalg.vector_norm]),
        reduction(lambda x, **how: (torch.var_mean(x.tanh(), correction=0, **how), torch.std_mean(x.tanh(), **how))),
        reduction(lambda x, **how: [torch.linalg.vector_norm(x, order, **how) for order in (1, math.inf)]),
        pointwise(lambda x: (x.sum(), x.max(), x.min(), x.argmax(), x.any(), x.float().mean()), dtypes=NUMBERS),
        along(lambda x, dim: (x.argmax(dim), x.argmin(dim, True), x.prod(dim), x.cumsum(dim)), NUMBERS),
        along(lambda x, dim: (*x.max(dim), *x.min(dim, True)), NUMBERS),
        *map(along, [torch.softmax, torch.log_softmax, torch.cumsum, torch.amin]),
        lambda s: (lambda x: (x.sum(), x.amax(1), x.mean(0), x.argmax(1)), [s.tensor([3, 301])]),
    ],
    "products": [
        *(shaped(torch.mm, *shapes) for shapes in [("mk", "kn"), ("MK", "KN"), ("MK", "Kn"), ("Mk", "kN")]),
        shaped(torch.mm, "MK", "KN", dtype=torch.float64),
        lambda s: (torch.mm, [s.tensor([13, 300], values=range(-3, 4)), s.tensor([300, 41], values=range(-3, 4))]),
        lambda s: (torch.bmm, [s.tensor([2, *shape], values=range(-3, 4)) for shape in ([170, 160], [160, 180])]),
        shaped(torch.bmm, "bMK", "bKN"),
        shaped(F.linear, "tMK", "NK", "N"),
        shaped(lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2), "M1", "MK", "KN"),
        shaped(lambda c, a, b: torch.baddbmm(c, a.expand(len(b), -1, -1), b), "b1N", "MK", "bKN"),
        shaped(torch.mv, "Mk", "k"),
        shaped(torch.dot, "K", "K"),
        shaped(lambda x, w, b: F.layer_norm(x + w, w.shape, w, b), "tbK", "K", "K"),
        shaped(lambda x: F.layer_norm(x + torch.arange(x.shape[2]), x.shape[1:]), "bkK"),
    ],
    "convolutions": [convolved, convolved],
    "moves": [
        pointwise(made_from_nothing, dtypes=ANY),
        pointwise(lambda x, y: (x.clone().copy_(castable(y, x)), x.repeat(2, 1, 3, 2)), 2, ANY),
        along(lambda x, dim: torch.cat([x, x.narrow(dim, 0, 0), x.flip(dim).float()], dim)),
        along(lambda x, dim: torch.stack([part * k for k, part in enumerate(x.unbind(dim))], dim)),
        along(lambda x, dim: x.exp().select(dim, -1) + x.chunk(2, dim)[0].sum(dim)),
        along(lambda x, dim: (x * 2).movedim(dim, 0)[1::2].flatten().tanh()),
        shaped(lambda x: F.pad(x, (2, -1, 0, 3), value=0.5), "bkK"),
        shaped(writes_to_parts, "bK", "k"),
        indexed(lambda x, dim, index, values: with_gradients(lambda x: x.gather(dim, index))(x)),
        indexed(lambda x, dim, index, values: (x.scatter_add(dim, index, values), x.scatter(dim, index, 2.0))),
        indexed(lambda x, dim, index, values: x.scatter(dim, index, values)),
        indexed(lambda x, dim, index, values: with_gradients(lambda x: x.index_select(dim, index.flatten()))(x)),
        indexed(lambda x, dim, index, values: x.movedim(dim, 0)[index], least=-1),
        along(lambda x, dim: [(*x.sort(dim=dim, descending=down, stable=True),) for down in (False, True)], ANY),
        along(lambda x, dim: x.sort(dim=dim, stable=True).values),
        *map(advanced, [lambda x, i, j: x[i, j], lambda x, i, j: x[:, i, j], lambda x, i, j: x[i, :, j]]),
        advanced(lambda x, i, j: x.index_put((i, j), x[0, 0], accumulate=True)),
        advanced(lambda x, i, j: F.embedding(j % 4, x[0], padding_idx=1) * F.one_hot(j % 4, 4)),
    ],
    "layers": [
        lambda s: (lambda x, i: torch.ops.aten._unsafe_index(x, [i]), [s.tensor([4, 5]), s.index([3], 4)]),
        lambda s: (lambda x: torch.ops.aten.var_mean.dim(x.tanh(), [1], False), [s.tensor([4, 5])]),
        lambda s: (
            lambda *args: F.conv1d(*args, 2, 1),
            [s.tensor(x, values=range(-3, 4)) for x in ([2, 3, 9], [5, 3, 4], [5])],
        ),
        along(lambda x, dim: torch._safe_softmax(x.masked_fill(x < 0, -math.inf), dim), [torch.float32]),
        lambda s: (lambda x: (x.tril(), x.triu(1), x.tril(-2)), [s.tensor([2, 5, 4], ANY)]),
        shaped(torch.vdot, "K", "K"),
        along(lambda x, dim: x.roll((2, -7), (dim, 0))),
        pointwise(lambda x: checked(x, x.isnan() | (x == x))),
        shaped(lambda x, w, b: F.conv1d(x, w[..., None].expand(-1, -1, 2) / 2, b, 2, 1), "bkK", "nk", "n"),
    ],
    "pooling": [
        lambda s: (with_indices(F.max_pool2d, **windows(s)), [image(s)]),
        averaged,
        adapted,
        shaped(lambda x: F.max_pool1d(x, 3, 2, 1) + F.avg_pool1d(x, 3, 2, 1), "bkK"),
    ],
    "norms": [
        batch_normalized(training=True),
        batch_normalized(training=True, affine=False, tracks=False),
        batch_normalized(training=False),
        batch_normalized(training=False, affine=False),
        group_normalized,
    ],
    "attention": [
        attended(is_causal=True),
        attended("padding", scale=0.3),
        attended("pairs"),
        attended("bias", shares_keys=True, enable_gqa=True),
    ],
    "images": [
        *(padded(mode, axes) for mode in ("replicate", "reflect") for axes in (1, 2)),
        sampled(align_corners=False),
        sampled(align_corners=True, padding_mode="border"),
    ],
    "gammas": [
        smooth(torch.lgamma),
        lambda s: (with_gradients(torch.digamma), [s.tensor([40], FLOATS, [1e-3, 0.3, 1.46, 7.5, 1e6, -0.4, -2.7])]),
        lambda s: (torch.digamma, [s.tensor([40], FLOATS, [0.0, -0.0, -1, -3, math.inf, -math.inf, math.nan])]),
    ],
    "decomposed": [
        *map(smooth, [lambda x: F.hardswish(x.nan_to_num(0, 0, 0)), lambda x: x.sigmoid().logit(1e-3)]),
        smooth(lambda x, y: torch.xlogy(x, y), 2),
        smooth(torch.logaddexp, 2),
        shaped(lambda x: F.glu(torch.cat([x, x * 2], -1)), "bk"),
        shaped(lambda x, slopes: F.prelu(x, slopes), "bkn", "k"),
        loss(lambda x, y, **how: F.binary_cross_entropy_with_logits(x.nan_to_num(0, 0, 0), y.sigmoid(), **how)),
        lambda s: (with_gradients(F.cross_entropy), [s.tensor([6, 4]), s.index([6], 4)]),
    ],
}


class Calls(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    @tensor_only
    def forward(self, arguments):
        return [function(*args) for function, args in zip(self.functions, arguments, strict=True)]


def draw_cases(group, rounds=ROUNDS):
    source = Source(seed=list(GROUPS).index(group))
    functions, arguments = zip(*(case(source) for case in GROUPS[group] for _ in range(rounds)), strict=True)
    source.fill("plain")
    return Calls(functions), arguments, source


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    ("group", "rounds"),
    [
        *((group, 1 if group in SLOW_TO_BUILD else ROUNDS) for group in GROUPS),
        *(pytest.param(group, ROUNDS, marks=pytest.mark.long) for group in SLOW_TO_BUILD),
    ],
)
def test_operations_equal_pytorch(group, rounds):
    calls, arguments, source = draw_cases(group, rounds)
    accelerator = Accelerator()
    for style in ("plain", "ties", "odd", "odd"):
        source.fill(style)
        with accelerator:
            compiled = calls(arguments)
        for number, (actual, expected) in enumerate(zip(compiled, calls(arguments), strict=True)):
            where = f"{group}[{number // rounds}] on {style} values"
            torch.testing.assert_close(
                actual, expected, rtol=1e-4, atol=3e-5, equal_nan=True, msg=f"{where}: {{}}".format
            )
    assert [program.left_to_pytorch for program in accelerator.programs] == [[]]


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_every_entry_of_the_table_has_a_case():
    missing = {name for name in {*RULES, *DECOMPOSED} if not name.startswith("bfloat16")}  # See test_bfloat16.py.
    cases = [draw_cases(group)[:2] for group in GROUPS]
    for first in range(ROUNDS):  # One round of each case is usually enough.
        for every, arguments in cases if missing else ():
            calls = Calls(every.functions[first::ROUNDS])
            tracer = Tracer(Calls.forward, calls, Nest.of_call((arguments[first::ROUNDS],), {}))
            missing -= {node.name.removesuffix("_") for node in tracer.trace().graph.nodes}
    assert missing == set()


def test_a_gradient_that_is_only_rounding_passes_the_check_of_the_build():
    """With one key, attention does not depend on its query."""
    attend = with_gradients(F.scaled_dot_product_attention)
    calls, accelerator = Calls([lambda *args: attend(*args)[1][::-1]]), Accelerator()
    with accelerator:
        calls([[torch.randn(2, 4, length, 16) for length in (20, 1, 1)]])
    assert not accelerator.fallbacks


def test_own_functions_are_accurate_over_all_floats():
    x = torch.arange(-(2**31), 2**31, 4099).to(torch.int32).view(torch.float32)
    x = torch.cat([x, torch.tensor([0, -0.0, 1, -1, math.inf, -math.inf, 88.7, 88.8, -103.9])])
    functions = [torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sigmoid]
    with Accelerator():
        results = Calls(functions)([[x]] * len(functions))
    for function, actual in zip(functions, results, strict=True):
        floor = 3e-39 if function is torch.sigmoid else 3e-45  # PyTorch's sigmoid also rounds those to zero.
        torch.testing.assert_close(actual, function(x.double()).float(), rtol=4e-7, atol=floor, equal_nan=True)


INDEXERS = {
    "gather": lambda x, i: x.gather(0, i),
    "scatter": lambda x, i: x.scatter(0, i, 1.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i, x),
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put((i,), x[:2]),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "embedding": lambda x, i: F.embedding(i, x[:, None]),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "cross_entropy": lambda x, i: F.cross_entropy(x.expand(2, 4), i),
}


@pytest.mark.parametrize("name", INDEXERS)
def test_a_bad_index_raises_and_the_program_still_works(name):
    calls, x, good = Calls([INDEXERS[name]]), torch.arange(4.0), torch.tensor([3, 0])
    expected = calls([[x, good]])
    with Accelerator():
        calls([[x, good]])
        for bad in (4, -5, 2**40, -(2**63), *([] if name in ("index", "index_put") else [-1])):
            with pytest.raises(IndexError, match="out of range"):
                calls([[x, torch.tensor([1, bad])]])
        torch.testing.assert_close(calls([[x, good]]), expected)


def test_integer_division_never_traps():
    calls, lowest = Calls([lambda x, y: (x // y, x % y)]), torch.tensor([-(2**63)])
    with Accelerator():
        calls([[torch.tensor([7]), torch.tensor([2])]])
        assert calls([[lowest, torch.tensor([-1])]]) == [(lowest, 0)]
        with pytest.raises(ZeroDivisionError):
            calls([[lowest, torch.tensor([0])]])


@pytest.mark.parametrize(
    "total",
    [
        lambda x: x.mean(0),
        lambda x: x.sum(),
        lambda x: x.T.sum(1),
        lambda x: x.square().sum(0).sqrt() - x.norm(dim=0) + 1,
        lambda x: x.logsumexp(0),
        lambda x: x[:, 0] @ x,
        lambda x: x.T @ x,
        lambda x: x.cumsum(0)[-1],
    ],
)
def test_long_sums_are_as_accurate_as_pytorchs(total):
    x, module = torch.full((2**17, 8), 0.1), nn.Module()
    exact = total(x.double())
    found = Accelerator().call(lambda module, x: total(x), module, (x,), {})
    error, pytorchs = ((each / exact - 1).abs().max() for each in (found, total(x)))
    assert error <= max(2 * pytorchs, 2e-7)
