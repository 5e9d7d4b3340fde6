import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from canter.core.errors import SettingError
from canter.core.random import Random
from canter.core.records import History, Obs
from canter.core.spaces import ActionPart, Leaf, Spaces
from canter.nets.actions import ActionMap
from canter.nets.body import Body
from canter.nets.encoders import HadamaxBlock, convolutions
from canter.nets.ensembles import ensemble_mlp, using_only_member
from canter.nets.inputs import ObsInputs
from canter.nets.layers import Dropout, NoisyLinear, evaluating, using_dropout, using_weight_noise
from canter.nets.memory import GRU, LSTM
from canter.nets.norms import BatchNorm, BatchRenorm, RMSNorm, UnitLinear, project_weights, using_batch_statistics
from canter.nets.optimizers import OPTIMIZERS, Adam
from canter.nets.statistics import Moments, ObsStatistics, RewardScale
from canter.nets.target import Target
from canter.nets.torch_optimizers import TorchOptimizer
from canter.nets.values import Dueling

VECTOR = Leaf(name="x", kind="number", shape=(2,), dtype="float32")
STOCK = {
    "adam": torch.optim.Adam,
    "radam": torch.optim.RAdam,
    "rmsprop": torch.optim.RMSprop,
    "centered-rmsprop": functools.partial(torch.optim.RMSprop, centered=True, alpha=0.95),
    "sgd": torch.optim.SGD,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def train_twins(make_ours, make_stock, max_grad_norm=None):
    ours, x = nn.Linear(3, 2), torch.randn(8, 3)
    stock = copy.deepcopy(ours)
    optimizer, reference = make_ours(ours.parameters()), make_stock(stock.parameters())
    for _ in range(12):
        optimizer.step(ours(x).square().sum())
        reference.zero_grad()
        stock(x).square().sum().backward()
        if max_grad_norm:
            nn.utils.clip_grad_norm_(stock.parameters(), max_grad_norm)
        reference.step()
    assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_equals_pytorchs(name):
    ours = functools.partial(OPTIMIZERS[name], lr=tensor(0.01), max_grad_norm=3.0)
    train_twins(ours, functools.partial(STOCK[name], lr=0.01), max_grad_norm=3.0)


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "Adagrad", "Rprop", "SGD"])
def test_an_adapted_optimizer_starts_from_the_state_that_it_would_make_itself(name):
    stock = functools.partial(getattr(torch.optim, name), lr=0.01, **({"momentum": 0.9} if name == "SGD" else {}))
    train_twins(lambda parameters: TorchOptimizer(stock(parameters)), stock)


def test_a_step_that_is_switched_off_changes_nothing():
    network = nn.Linear(2, 1)
    optimizer = Adam(network.parameters(), 0.1)
    both = nn.ModuleList([network, optimizer])
    before = copy.deepcopy(both.state_dict())
    optimizer.step(network(torch.ones(2)).sum(), when=tensor(False))
    assert_close(both.state_dict(), before)
    optimizer.step(network(torch.ones(2)).sum(), when=tensor(True))
    assert_close(network.bias.detach(), before["0.bias"] - 0.1)


def test_a_target_mixes_weights_and_copies_buffers():
    online = nn.BatchNorm1d(1)
    target = Target(online)
    nn.init.constant_(online.weight, 5)
    online.running_mean.fill_(7)
    target.follow(0.25)
    assert (target.network.weight.item(), target.network.running_mean.item()) == (2, 7)
    assert not target(torch.ones(2, 1)).requires_grad


def test_evaluating_gives_each_layer_its_own_mode_back():
    network = nn.Sequential(nn.Dropout(), nn.Dropout().eval())
    with evaluating(network):
        assert network(torch.ones(50)).tolist() == [1] * 50
    assert [layer.training for layer in network] == [True, False]


@pytest.mark.parametrize(("ours", "stock"), [(GRU, nn.GRUCell), (LSTM, nn.LSTMCell)])
def test_each_cell_equals_pytorchs(ours, stock):
    cell, reference = ours(3, 4), stock(3, 4)
    cell.from_input.load_state_dict({"weight": reference.weight_ih, "bias": reference.bias_ih})
    cell.from_state.load_state_dict({"weight": reference.weight_hh, "bias": reference.bias_hh})
    x, state = torch.randn(5, 3), torch.randn(5, cell.state_size)
    expected = reference(x, state) if ours is GRU else torch.cat(reference(x, state.chunk(2, -1)), -1)
    assert_close(cell(x, state), expected)


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_unrolling_repeats_acting_across_a_reset_and_burn_in_passes_no_gradient(memory):
    body = Body([VECTOR], hidden=(), activation="tanh", memory=memory, memory_size=4)
    x, linked = torch.randn(6, 1, 1, 2, requires_grad=True), tensor([0, 1, 1, 1, 0, 1]).bool()[:, None]
    state, carried, acted = torch.randn(1, body.cell.state_size), [], []
    for t in range(6):
        carried.append(state * (t != 4))
        obs = Obs(leaves={"x": x[t]}, carry={"state": carried[-1]})
        acted.append(body(obs))
        state = body.next_state(obs).detach()
    stored = torch.where(linked[..., None], torch.nan, torch.stack(carried)).nan_to_num(9)  # Stale where linked.
    history = History(leaves={"x": x}, carry={"state": stored}, linked=linked, burn_in=2)
    unrolled = body(Obs(leaves={}, history=history))
    assert_close(unrolled, torch.stack(acted))
    reached = torch.autograd.grad(unrolled[3].sum(), x)[0].flatten(1).any(1)
    assert reached.tolist() == [False, False, True, True, False, False]


def test_inputs_are_one_hot_channel_first_and_stacked():
    category = Leaf(name="c", kind="category", shape=(2,), dtype="int64", sizes=(2, 3), starts=(-1, 5))
    image = Leaf(name="i", kind="image", shape=(4, 5, 3), dtype="uint8", channels_last=True, bounds=(0, 255))
    inputs, pixels = (
        ObsInputs([category, image], frames=2, normalize=True),
        torch.zeros(1, 2, 4, 5, 3, dtype=torch.uint8),
    )
    pixels[0, 1, 3, 4, 2] = 255
    prepared = inputs({"c": tensor([[[-1, 7], [0, 5]]]), "i": pixels})
    assert inputs.shapes == {"c": (2, 5), "i": (6, 4, 5)}
    assert prepared["c"].tolist() == [[[1, 0, 0, 0, 1], [0, 1, 1, 0, 0]]]
    assert (prepared["i"].nonzero().tolist(), prepared["i"].max()) == ([[0, 5, 3, 4]], 1)


def test_moments_merged_in_pieces_equal_those_of_the_whole():
    samples, moments = np.random.default_rng(0).normal(1e6, 0.1, (100, 2)), Moments((2,))
    for piece in np.split(samples, [1, 40]):
        moments.absorb(piece)
    np.testing.assert_allclose([moments.mean, moments.variance], [samples.mean(0), samples.var(0)], rtol=1e-7)


def test_tiny_units_are_standardised_and_a_constant_is_only_centred():
    inputs, statistics = ObsInputs([VECTOR], frames=1, normalize=True), ObsStatistics([VECTOR])
    statistics.absorb({"x": np.array([[1e-7, 5], [3e-7, 5]], np.float32)}, inputs.modules())
    assert inputs({"x": tensor([[[3e-7, 6.0]]])})["x"][0].tolist() == pytest.approx([1, 1], rel=1e-4)


@pytest.mark.parametrize(("sums", "divisor"), [([-2, 2], 2), ([99, 101], 10.1), ([0, 0], 1)])
def test_the_reward_divisor_is_the_deviation_or_a_tenth_of_the_peak(sums, divisor):
    scale = RewardScale()
    scale.absorb(np.array(sums, float))
    assert scale.divisor.item() == pytest.approx(divisor)


def test_each_dimension_of_an_action_has_its_own_bounds():
    part = ActionPart(name="a", kind="number", shape=(3,), low=(0, -8, 2), high=(10, -4, np.inf))
    mapped = ActionMap(Spaces(leaves=(), parts=(part,)), "any")(tensor([[0.5, -3.0, 1.5], [2.0, 0.0, -1.0]]))
    assert mapped["a"].tolist() == [[7.5, -8, 3.5], [10, -6, 2]]


def test_a_combination_unravels_to_its_choices_and_warm_up_draws_only_legal_ones():
    part = ActionPart(name="a", kind="choice", shape=(2,), sizes=(2, 3), starts=(10, -1))
    actions = ActionMap(Spaces(leaves=(), parts=(part,)), "discrete")
    assert actions(tensor([0, 2, 4]))["a"].tolist() == [[10, -1], [10, 1], [11, 0]]
    assert actions.uniform(50, tensor([0, 1, 1, 0, 1]).bool().expand(50, 5), Random(0)).unique().tolist() == [3, 5]


def test_dueling_depends_on_neither_other_rows_nor_a_constant_advantage():
    head, features = Dueling(3, actions=4, width=2, linear=nn.Linear), torch.randn(5, 3)
    before = head(features)
    head.advantage.bias.data += tensor([7.0, -2.0]).repeat(4)
    assert_close(head(features[:1]), before[:1])
    assert_close(before.view(5, 4, 2).mean(1), head.value(features))


def test_a_noisy_layer_is_the_papers_and_its_mean_outside():
    layer, x, twin = NoisyLinear(4, 3), torch.randn(5, 4), Random(0)
    of_in, of_out = (noise.sign() * noise.abs().sqrt() for noise in (twin.normal((4,)), twin.normal((3,))))
    with using_weight_noise(layer, Random(0)):
        assert_close(layer(x), x @ (layer.weight + 0.25 * of_out.outer(of_in)).T + layer.bias + 0.25 * of_out)
    assert_close(layer(x), x @ layer.weight.T + layer.bias)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 200), (4, 10, 10), (3, 35, 35), (1, 36, 36), (3, 210, 160)])
def test_a_network_that_fits_is_found_for_any_image(shape):
    assert 0 < convolutions(shape)(torch.zeros(1, *shape)).shape[1] <= 64 * 144


@pytest.mark.parametrize(
    ("vision", "features"), [("nature", 3136), ("gamma", 3136), ("hadamax", 7744), ("small", 48672)]
)
def test_the_published_bodies_have_their_sizes(vision, features):
    assert convolutions((4, 84, 84), vision)(torch.zeros(1, 4, 84, 84)).shape == (1, features)


def test_a_body_too_large_for_the_image_is_refused():
    with pytest.raises(SettingError, match="needs larger images"):
        convolutions((4, 10, 10), "nature")


def test_hadamax_has_the_published_number_of_weights():
    screen = Leaf(name="x", kind="image", shape=(84, 84), dtype="uint8", bounds=(0, 255))
    body = Body([screen], hidden=(512,), activation="gelu", layer_norm=True, vision="hadamax", frames=4)
    assert sum(weight.numel() for weight in body.encoder.parameters()) == 156_608
    assert sum(weight.numel() for weight in body.parameters()) + 513 * 4 == 4_125_124


@pytest.mark.parametrize(("outputs", "expected"), [([3, 1, 5, -5], [0.7076, 0.0252]), ([3, 1, -5, 5], [-0.1336] * 2)])
def test_a_hadamax_block_by_hand(outputs, expected):
    block = HadamaxBlock(1, 2, kernel=1, window=1, stride=1, pool_padding=(0, 0))
    block.convolution.bias.data = tensor(outputs).float()
    assert block(torch.zeros(1, 1, 1, 1)).flatten().tolist() == pytest.approx(expected, abs=1e-4)


def test_a_users_encoder_keeps_its_weights_and_must_give_flat_features():
    class Own(nn.Linear):
        def __init__(self, shapes):
            super().__init__(shapes["x"][0], 3)
            nn.init.constant_(self.weight, 7).requires_grad_(False)

        def forward(self, leaves):
            return super().forward(leaves["x"])

    class Unflat(Own):
        def forward(self, leaves):
            return leaves["x"][..., None]

    body = Body([VECTOR], hidden=(4,), activation="tanh", encoder=Own).init_orthogonal()
    assert (body.encoder.weight == 7).all()
    assert all(weight is not body.encoder.weight for weight in Adam(body.parameters(), 0.1).weights)
    with pytest.raises(SettingError, match=r"gave shape \(2, 2, 1\)"):
        Body([VECTOR], hidden=(), activation="tanh", encoder=Unflat)


def test_an_ensemble_is_its_members_side_by_side_and_only_picks_one():
    ensemble, x = ensemble_mlp(3, [4, 5, 2], "tanh", layer_norm=True), torch.randn(6, 7, 4)
    first, norm, _, last = ensemble
    for weight in norm.parameters():
        weight.data.normal_()
    for k in range(3):
        hidden = nn.functional.layer_norm(x @ first.weight[k] + first.bias[k], (5,), norm.scale[k, 0], norm.shift[k, 0])
        expected = hidden.tanh() @ last.weight[k] + last.bias[k]
        with using_only_member(ensemble, k):
            assert_close(ensemble(x), expected[None])
        assert_close(ensemble(x)[k], expected)
        assert_close(ensemble.each(torch.stack([x * (each == k) for each in range(3)]))[k], expected)


def test_dropout_keeps_the_mean_and_needs_a_source_of_noise():
    layer, x = Dropout(0.2), torch.ones(10_000)
    with using_dropout(layer, Random(0)):
        first, second = layer(x), layer(x)
    assert (first.unique().tolist(), first.mean().item()) == ([0, 1.25], pytest.approx(1, abs=0.02))
    assert not torch.equal(first, second)
    assert torch.equal(layer(x), x)


@pytest.mark.parametrize("make", [BatchNorm, functools.partial(BatchRenorm, warmup_batches=3)], ids=["plain", "renorm"])
def test_batch_norm_and_renorm_in_its_warm_up_equal_pytorchs_for_each_member(make):
    alone, ensemble = make(4), make(4, 2)
    stock = nn.BatchNorm1d(4, eps=alone.eps, momentum=0.01)
    for _ in range(3):
        x = (3 * torch.randn(2, 6, 4) + 1).requires_grad_()
        with using_batch_statistics(alone), using_batch_statistics(ensemble):
            outputs = [stock(x[1]), alone(x[1].view(3, 2, 4)).view(6, 4), ensemble(x)[1]]
        slopes = [torch.autograd.grad(output.exp().sum(), x)[0] for output in outputs]
        assert_close((outputs[1:], slopes[1:]), (outputs[:1] * 2, slopes[:1] * 2))
    assert_close([alone(x[1]), ensemble(x)[1]], [stock.eval()(x[1])] * 2)


@pytest.mark.parametrize(
    ("batch", "expected"),
    [([1, 5], [1, 5]), ([4, 16], [2, 8]), ([-0.1, 0.1], [-0.3178, 0.3178])],
    ids=["within the limits", "far and wide", "narrow"],
)
def test_renormalisation_corrects_toward_the_running_statistics_within_limits(batch, expected):
    layer, x = BatchRenorm(1, warmup_batches=0), tensor(batch).float()[:, None].requires_grad_()
    with using_batch_statistics(layer):
        output = layer(x)[:, 0]
    assert output.tolist() == pytest.approx(expected, rel=1e-3)
    assert torch.autograd.grad(output.sum(), x)[0].abs().max() < 1e-5  # The correction passes no gradient.


def test_projection_by_hand_for_each_member_and_never_of_a_bias():
    linear, norm, rms = UnitLinear(2, 1, members=2, bias=True), BatchNorm(2), RMSNorm(2)
    linear.weight.data, linear.bias.data = tensor([[[3.0], [4]], [[0], [-2]]]), tensor([[[7.0]], [[7]]])
    norm.scale.data, norm.shift.data, rms.scale.data = tensor([3.0, 0]), tensor([0.0, 4]), tensor([3.0, 4])
    project_weights(layers := nn.ModuleList([linear, norm, rms]))
    expected = [0.6, 0.8, 0, -1, 7, 7, 0.8485, 0, 0, 1.1314, 0.8485, 1.1314]
    assert nn.utils.parameters_to_vector(layers.parameters()).tolist() == pytest.approx(expected, abs=1e-4)
    assert_close(rms(x := torch.randn(3, 2)), nn.functional.rms_norm(x, (2,), rms.scale, 1e-6))
