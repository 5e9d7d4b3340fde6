"""Signatures are alike, and an override that does not fit is named with its file and line."""

import inspect
import re
import sys
import typing
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from subjects import without_curve

import canter
from canter.agents import C51, DQN, MRQ, PPO, SAC, TD3, TQC
from canter.agents.overrides import called_by_canter
from canter.agents.registry import ALGORITHMS
from canter.core.settings import settings_of
from canter.maths.distributions import Categorical

TINY = {"steps": 24, "hidden": (4,), "batch_size": 8, "warmup_steps": 16, "num_envs": 2, "rollout_steps": 4}
TINY |= {"model_updates": 1}
QUIET = {"compile": "off", "progress": False, "eval_every_steps": 0, "preset": "none"}
FORMS = {
    "target": {"batch", "batch random"},
    "critic_loss": {"batch random", "batch value", "batch error"},
    "actor_loss": {"batch", "batch log_prob", "batch log_ratio", "batch action log_prob"},
}


def train(cls, **settings):
    tiny = {name: value for name, value in TINY.items() if name in {"steps", *settings_of(cls.Settings)}}
    with without_curve():
        return canter.train(
            cls, "Pendulum-v1" if issubclass(cls, SAC | TD3 | MRQ) else "CartPole-v1", **QUIET | tiny | settings
        )


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}, line {first + next(k for k, line in enumerate(lines) if text in line)}: "


@pytest.mark.parametrize("hook", FORMS)
def test_relatives_have_one_signature_and_every_hook_is_called(hook):
    for cls in (cls for entry in ALGORITHMS.values() if hasattr(cls := entry.load(), hook)):
        forms = {" ".join(inspect.signature(vars(each)[hook]).parameters) for each in cls.__mro__ if hook in vars(each)}
        assert len(forms) == 1 or (hook, cls.__name__) == ("target", "IQN")  # It alone among DQN's draws fractions.
        assert {form.removeprefix("self ") for form in forms} <= FORMS[hook]
        assert hook in called_by_canter(cls)


@pytest.mark.parametrize("update", ["update", "update_critics", "update_actor"])
def test_updates_take_a_batch_and_random(update):
    having = {name: method for name, entry in ALGORITHMS.items() if (method := getattr(entry.load(), update, None))}
    others = {name for name, each in having.items() if [*inspect.signature(each).parameters][1:] != ["batch", "random"]}
    assert others <= {"dac", "off-pac", "emphatic-ac", "geoff-pac", "cof-pac"}  # Two levels, or traces to hand on.


class Forgetful(SAC):
    def target(self, batch):
        return batch.reward


class Greedy(PPO):
    def update(self, batch, random, epoch):
        return {}


class Mixin:
    def make_head(self, features):
        raise NotImplementedError


class Mixed(Mixin, DQN):
    pass


@pytest.mark.parametrize(
    ("cls", "name", "remedy"),
    [
        (Forgetful, "target", "def target(self, batch, random)"),
        (Greedy, "update", "def update(self, batch, random)"),
        (Mixed, "make_head", "def make_head(self, features, outputs)"),
    ],
)
def test_a_wrong_signature_is_named_before_the_run_begins(cls, name, remedy):
    with pytest.raises(canter.CanterError, match=re.escape(line_of(getattr(cls, name), "def "))) as caught:
        train(cls)
    assert remedy in str(caught.value)
    assert list(Path().iterdir()) == []


def changing(parent, name, change):
    def override(self, *arguments):
        return change(getattr(parent, name)(self, *arguments), arguments[0])

    override.__code__ = override.__code__.replace(co_name=name)
    return type("Mine", (parent,), {name: override}), override


MISTAKES = {
    "column": (DQN, "target", lambda x, _: x[..., None], r"\(8, 1\), but must give one value for each sample"),
    "square": (SAC, "target", lambda x, batch: x[..., None] + batch.reward, r"shape \(8, 8\)"),
    "mean": (DQN, "target", lambda x, _: x.mean(), r"shape \(\), but must give one value for each sample"),
    "no row": (TQC, "target", lambda x, _: x.mean(-1), r"a row for each sample, of shape \(8, N\)"),
    "nothing": (C51, "target", lambda x, _: None, "returned None"),
    "no dict": (PPO, "target", lambda x, _: x["advantage"], "must give a dict"),
    "entry": (PPO, "target", lambda x, _: x | {"advantage": x["advantage"][..., None]}, r"1\) as 'advantage'"),
    "no pair": (DQN, "critic_loss", lambda x, batch: batch.mean(x[0]), "must give a pair"),
    "unaveraged": (PPO, "actor_loss", lambda x, batch: x * batch.weight, "a loss is one number.*batch.mean"),
    "delayed": (TD3, "actor_loss", lambda x, _: 1.0, "type float, but a loss is one number, as a tensor"),
    "temperature": (SAC, "alpha_loss", lambda x, _: x.expand(2), "a loss is one number"),
    "latent": (MRQ, "target", lambda x, _: x[..., None], r"\(8, 1\), but must give one value for each sample"),
    "no batch": (DQN, "sample", lambda x, _: x.reward, "must give a batch"),
    "no metrics": (SAC, "update_critics", lambda x, _: x["critic_loss"], "must give a dict of metrics"),
    "no network": (PPO, "make_critic", lambda x, _: None, "returned None, not a network"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("compile_", ["off", pytest.param("on", marks=pytest.mark.long)])
def test_a_wrong_shape_is_named_with_the_line_that_returned_it(mistake, compile_):
    *change, message = MISTAKES[mistake]
    cls, override = changing(*change)
    with pytest.raises(canter.CanterError, match=f"^{re.escape(line_of(override, 'return '))}.*{message}"):
        train(cls, compile=compile_)
    assert sys.getprofile() is None


def test_a_head_of_the_wrong_width_is_named_unless_the_class_reads_it_itself():
    class Wide(DQN):
        def make_head(self, features, outputs):
            return torch.nn.Linear(features, 2 * outputs)

    class Halved(Wide):
        def act(self, obs, random, greedy):
            return canter.Decision(self.q(obs)[..., :2].argmax(-1))

    with pytest.raises(canter.CanterError, match=re.escape(line_of(Wide.make_head, "return ")) + ".*4 outputs.*for 2"):
        train(Wide)
    assert sys.getprofile() is None
    train(Halved)


class Changed(torch.nn.Module):
    def __init__(self, network, change):
        super().__init__()
        self.network, self.change = network, change

    def forward(self, *inputs):
        return self.change(self.network(*inputs))


class Unsummed(Categorical):
    def log_prob(self, action):
        return super().log_prob(action)[..., None]


MISFITS = {
    "column": (PPO, "make_critic", lambda x: x[..., None], r"shape \(4, 2, 1\), but must give shape \(4, 2\)"),
    "turned": (TD3, "make_critics", lambda x: x.T, r"shape \(8, 2\), but must give shape \(K, 8\)"),
    "lone": (SAC, "make_critics", lambda x: x[0], r"shape \(8,\), but must give shape \(K, 8\)"),
    "unsummed": (PPO, "make_actor", lambda x: Unsummed(x.describe()["probabilities"].log()), "summed over the action"),
}


@pytest.mark.parametrize("misfit", MISFITS)
@pytest.mark.parametrize("compile_", ["off", pytest.param("on", marks=pytest.mark.long)])
def test_a_network_of_the_wrong_shape_is_named_by_the_method_that_made_it(misfit, compile_):
    parent, name, change, message = MISFITS[misfit]

    def make(self, *arguments):
        return Changed(getattr(parent, name)(self, *arguments), change)

    with pytest.raises(canter.CanterError, match=f"^{re.escape(line_of(make, 'def '))}.*{message}"):
        train(type("Mine", (parent,), {name: make}), compile=compile_)


def test_a_network_that_fits_is_not_blamed_for_another_error():
    class Failing(SAC):
        def make_critics(self):
            return Changed(super().make_critics(), lambda x: x)

        def target(self, batch, random):
            return batch.reward + batch.reward[:3]

    with pytest.raises(RuntimeError, match=r"^The size of tensor"):
        train(Failing)


def test_an_action_of_the_wrong_shape_is_named():
    class Column(DQN):
        def act(self, obs, random, greedy):
            return canter.Decision(self.q(obs).argmax(-1, keepdim=True))

    with pytest.raises(canter.CanterError, match=re.escape(line_of(Column.act, "def ")) + r".*of shape \(2,\)"):
        train(Column)


def test_an_override_that_a_relative_goes_round_is_warned_of():
    cls, _ = changing(canter.agents.DroQ, "update", lambda x, _: x)
    with pytest.warns(canter.CanterWarning, match="Mine.update is never called.*update_critics or update_actor"):
        train(cls, updates_per_round=1)


def test_an_error_in_an_override_stays_as_it_is():
    cls, _ = changing(DQN, "target", lambda x, _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(cls)
    assert sys.getprofile() is None


def test_a_class_may_change_a_method_together_with_its_caller_and_give_each_critic_its_target():
    class Paired(DQN):
        def target(self, batch, random):
            return batch.reward[..., None] + random.normal((*batch.reward.shape, 2))

        def critic_loss(self, batch, random):
            losses = (self.q(batch.obs) - self.target(batch, random)).square().sum(-1)
            return losses, losses

    class Apart(SAC):
        def target(self, batch, random):
            action, _ = self.actor(batch.next_obs).sample(random)
            return batch.reward + batch.discount * self.critics_target(batch.next_obs, action)

    for cls in (Paired, Apart):
        assert train(cls).metrics["updates"].max() > 0


def test_a_misspelt_override_is_warned_of_and_a_helper_is_not():
    class Misspelt(SAC):
        def critics_loss(self, batch, error):
            raise NotImplementedError

        def targets(self, batch, random):
            return super().target(batch, random)

        def target(self, batch, random):
            return self.targets(batch, random)

    with pytest.warns(canter.CanterWarning, match="is never called") as caught:
        train(Misspelt)
    (message,) = (str(each.message) for each in caught if "never called" in str(each.message))
    assert message.startswith(line_of(Misspelt.critics_loss, "def "))
    assert message.endswith("override critic_loss?")


def test_a_count_of_critics_that_comes_too_late_is_warned_of():
    class Late(SAC):
        def __init__(self, spaces, settings):
            super().__init__(spaces, settings)
            self.critic_count = 10

    with pytest.warns(canter.CanterWarning, match="sets critic_count after its 2 critics were built"):
        train(Late)


@pytest.mark.parametrize("kind", [Callable, Callable | None, typing.Callable, Callable[[float], float]], ids=str)
def test_a_setting_takes_code_however_it_is_annotated(kind):
    Path("shape.py").write_text("def halved(x):\n    return x / 2\n")
    settings = type("Settings", (DQN.Settings,), {"__annotations__": {"shape": kind}, "shape": None})
    assert settings_of(settings)["shape"].takes_code
    assert settings(shape="shape.py:halved").shape(3) == 1.5


@pytest.mark.parametrize("parent", [canter.agents.PPO, canter.agents.TRPO])
def test_an_override_of_the_actors_loss_gets_standardised_advantages(parent):
    seen = []

    class Watching(parent):
        def actor_loss(self, batch, log_ratio):
            seen.append(batch.extras["advantage"])
            return -batch.mean(log_ratio.exp() * seen[-1])

    settings = {"steps": 16, "num_envs": 1, "rollout_steps": 16, "batch_size": 8, "epochs": 1, "eval_every_steps": 0}
    canter.train(Watching, "CartPole-v1", compile="off", progress=False, **settings)
    assert (seen[0].mean().item(), seen[0].std().item()) == pytest.approx((0, 1), abs=1e-5)
