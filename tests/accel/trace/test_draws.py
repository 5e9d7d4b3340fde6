"""Sampling in compiled code gives eager's numbers, and leaves each generator where eager code would."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn

from canter.accel import Accelerator
from canter.core.marks import tensor_only
from canter.core.random import Random

pytestmark = pytest.mark.filterwarnings("error::canter.core.errors.CanterWarning")


class Sampler(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.noise = body, nn.Buffer(torch.zeros(6, 20))

    @tensor_only
    def forward(self, x, random):
        return self.body(self, x, random)


def compare(body):
    """Gives the one program that ran."""

    def outcome(call):
        torch.manual_seed(0)
        sampler, random = Sampler(body), Random(0)
        results = [call(sampler, x, random) for x in torch.randn(3, 6, 20)]
        return results, sampler.noise, torch.rand(2), random.normal([2]), random.uniform([2])

    accelerator = Accelerator()
    compiled = outcome(lambda sampler, *args: accelerator.call(Sampler.forward.__wrapped__, sampler, args, {}))
    torch.testing.assert_close(compiled, outcome(Sampler.__call__), rtol=1e-4, atol=1e-5)
    (program,) = accelerator.programs
    return program


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    result = function(x)
    return result.detach(), torch.autograd.grad(result.sum(), x)


def beta_policy(x, random):
    alpha, beta = (F.softplus(x) + 1).chunk(2, -1)
    action = random.beta(alpha, beta)
    return D.Beta(alpha, beta).log_prob(action) + D.Beta(alpha, beta).entropy() + action


def test_the_draws_of_random_compile_and_need_no_global_generator():
    def draws(_, x, random):
        whole = random.integers(7, [50]), random.permutation(10, [3]), random.categorical(x)
        return whole, with_gradient(lambda x: random.gamma(x.exp()), x)

    program = compare(draws)
    assert program.left_to_pytorch == program.global_draws == []


def test_a_beta_policy_compiles():
    assert compare(lambda _, x, random: with_gradient(lambda x: beta_policy(x, random), x)).left_to_pytorch == []


SAMPLERS = {
    "choices": lambda x: (
        (D.Categorical(logits=x).sample(), D.Categorical(logits=x).sample([5]), D.OneHotCategorical(logits=x).sample()),
        (torch.multinomial(x[0].exp(), 1), torch.multinomial(x.T.double().exp(), 4, replacement=True)),
        (D.Bernoulli(logits=x).sample([2]), torch.bernoulli(x.T.double().sigmoid()), F.gumbel_softmax(x, hard=True)),
    ),
    "normals": lambda x: (
        (D.Normal(x, x.exp()).sample([2]), D.Normal(x[0, :3], 2).sample(), D.LogNormal(x, 0.1).sample()),
        (torch.normal(x.T, 2), torch.normal(1, x.T.exp()), torch.normal(x[0], x.exp()), torch.normal(0, 2, [3])),
        with_gradient(lambda x: D.Normal(x, x.exp()).rsample(), x),
    ),
    "others": lambda x: (
        [kind(x, x.abs() + 5).rsample() for kind in (D.Uniform, D.Laplace, D.Gumbel, D.Cauchy)],
        (D.Exponential(x.exp()).sample(), torch.randint(5, [9]), torch.randperm(9), torch.randn_like(x.T * 2)),
    ),
    "dropout after attention": lambda x: F.dropout(F.scaled_dot_product_attention(*[x[None, None]] * 3)),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_pytorchs_samplers_leave_only_their_noise_to_it(name):
    program = compare(lambda _, x, random: SAMPLERS[name](x))
    assert program.left_to_pytorch == []
    assert program.global_draws[0] in str(program)


def test_noise_keeps_its_place_behind_a_sampler_that_rejects():
    program = compare(lambda _, x, random: (torch.rand(3), D.Gamma(x.exp(), 1).sample(), torch.randn(3)))
    assert (program.global_draws, program.left_to_pytorch) == (["rand"], ["_standard_gamma", "randn"])


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x, _: self.noise.normal_() + x,
        lambda self, x, _: self.noise.mul_(2).uniform_() + x,
        lambda self, x, _: self.noise.copy_(torch.randn_like(x * 2)) + x,
        lambda self, x, _: (self.noise + x, self.noise.normal_() + x),
    ],
)
def test_noise_may_be_drawn_into_state(body):
    assert compare(body).left_to_pytorch == []


@pytest.mark.parametrize(
    ("sample", "bad"),
    [
        (lambda p: torch.multinomial(p, 1), [[-1, 2], [math.nan, 1], [math.inf, 1], [0, 0]]),
        (lambda p: torch.normal(p, p), [[-1, 1], [math.nan, 1]]),
        (torch.bernoulli, [[-0.1, 1], [1.1, 1], [math.nan, 1]]),
    ],
)
def test_parameters_that_pytorch_refuses_are_refused(sample, bad):
    sampler = Sampler(lambda _, x, random: sample(x))
    with Accelerator():
        sampler(torch.tensor([0.5, 0.5]), None)
        for values in torch.tensor(bad):
            with pytest.raises(RuntimeError):
                sample(values)
            with pytest.raises(RuntimeError, match=r'negative or NaN.*compile="off"'):
                sampler(values, None)
