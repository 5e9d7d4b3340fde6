"""Draws that are made ahead are those of a plain generator, and those made from them have their distributions."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats

from canter.core.errors import CanterError
from canter.core.random import _BOOST, ProxyRandom, Random, _gamma_quantile
from canter.core.seeds import derive_generator


@pytest.mark.parametrize("kind", ["normal", "uniform"])
@pytest.mark.parametrize("interruption", [None, "save", "resume", "copy"])
def test_draws_of_any_sizes_and_their_state_are_a_plain_generators(kind, interruption):
    random, plain = Random(3, "test"), derive_generator(3, "test", kind)
    draw = plain.standard_normal if kind == "normal" else plain.random
    for shape in [(), (0, 2), (3, 2), (1017,), (1024,), (5,), (3000,), (1023,), (2,), (1022,), (1, 1)]:
        np.testing.assert_array_equal(getattr(random, kind)(shape), draw(shape, np.float32), strict=True)
        if interruption == "copy":
            random = copy.deepcopy(random)
        elif interruption:
            state = random.state_dict()
            assert state[kind] == plain.bit_generator.state
            if interruption == "resume":
                getattr(random, kind)((7,))
                random.load_state_dict(state)


def test_a_filler_follows_a_loaded_state():
    random, out = Random(0), np.zeros(3, np.float32)
    fill, state = random.filler("normal", out), random.state_dict()
    fill()
    first = out.tolist()
    fill()
    assert out.tolist() != first
    random.load_state_dict(state)
    fill()
    assert out.tolist() == first


DRAWS = 40_000
KOLMOGOROV_LIMIT = 1.95 / DRAWS**0.5  # A true sample passes it once in a thousand times.


def assert_frequencies(found, expected):
    counts, expected = found.flatten().bincount(minlength=len(expected)).numpy(), np.array(expected)
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], found.numel() * expected[expected > 0]).pvalue > 0.001


def test_integers_are_even_and_reach_every_value_of_a_large_count():
    random = Random(0)
    assert_frequencies(random.integers(5, (DRAWS,)), [0.2] * 5)
    assert_frequencies(random.integers(2**30, (DRAWS,)) % 4, [0.25] * 4)
    assert random.integers(torch.tensor([1, 2, 7]), (1000, 3)).amax(0).tolist() == [0, 1, 6]
    with pytest.raises(CanterError, match="at least 1"):
        random.integers(0, (2,))


def test_every_permutation_is_equally_likely():
    orders = Random(0).permutation(3, (DRAWS,))
    assert (orders.sort().values == torch.arange(3)).all()
    assert_frequencies(3 * orders[:, 0] + orders[:, 1], [0, 1 / 6, 1 / 6, 1 / 6, 0, 1 / 6, 1 / 6, 1 / 6, 0])


def test_categorical_follows_the_softmax():
    logits = torch.tensor([1.0, 0.0, 2.0, 5.0]).log() + 3
    assert_frequencies(Random(0).categorical(logits.expand(DRAWS, 4)), [1 / 8, 0, 2 / 8, 5 / 8])


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
@pytest.mark.parametrize("normal", [-8.0, 8.0])
def test_the_most_extreme_noise_gives_valid_draws(uniform, normal):
    random = ProxyRandom(lambda kind, shape: torch.full(shape, uniform if kind == "uniform" else normal))
    assert random.integers(3, ()) == (2 if uniform else 0)
    assert random.categorical(torch.tensor([-torch.inf, -50.0])) == 1
    alpha = torch.tensor([1e-3, 1.0, 1e6], requires_grad=True)
    share, size = random.beta(alpha, alpha[:, None]), random.gamma(alpha)
    assert ((share > 0) & (share < 1)).all()
    assert (size > 0).all()
    assert torch.autograd.grad(share.sum() + size.sum(), alpha)[0].isfinite().all()


@pytest.mark.parametrize("concentration", [0.1, 1.0, 3.5, 200.0])
def test_gamma_has_its_distribution_and_an_unbiased_gradient(concentration):
    given = torch.full((DRAWS,), concentration, requires_grad=True)
    draws = Random(0).gamma(given)
    assert stats.kstest(draws.detach(), stats.gamma(concentration).cdf).statistic < KOLMOGOROV_LIMIT
    (slopes,) = torch.autograd.grad(draws.square().sum(), given)  # The mean square is a (a + 1).
    assert abs(slopes.mean() - (2 * concentration + 1)) < 4 * slopes.std() / DRAWS**0.5


@pytest.mark.parametrize(("alpha", "beta"), [(0.5, 0.5), (1.0, 4.0), (30.0, 2.0)])
def test_beta_has_its_distribution_and_unbiased_gradients(alpha, beta):
    given = torch.tensor([alpha, beta]).repeat(DRAWS, 1).requires_grad_()
    draws = Random(0).beta(*given.T)
    assert stats.kstest(draws.detach(), stats.beta(alpha, beta).cdf).statistic < KOLMOGOROV_LIMIT
    (slopes,) = torch.autograd.grad(draws.sum(), given)  # The mean is a / (a + b).
    error = slopes.mean(0) - torch.tensor([beta, -alpha]) / (alpha + beta) ** 2
    assert (error.abs() < 4 * slopes.std(0) / DRAWS**0.5).all()


def test_the_series_for_a_gammas_quantile_is_exact_to_five_places():
    z = torch.linspace(-6, 6, 49, dtype=torch.float64)
    found = stats.gamma(_BOOST).cdf(_gamma_quantile(z.new_tensor(_BOOST), z))
    np.testing.assert_allclose(found, stats.norm.cdf(z), atol=5e-6, rtol=0)


def test_a_concentration_that_is_not_positive_gives_nan():
    assert Random(0).gamma(torch.tensor([0.0, -0.5, torch.nan])).isnan().all()
