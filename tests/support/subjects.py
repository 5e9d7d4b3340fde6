"""Each registered algorithm, as the conformance suite trains it."""

import functools
from dataclasses import dataclass
from unittest import mock

import gymnasium
import numpy as np
from gymnasium import spaces

import canter
from canter.agents.registry import ALGORITHMS
from canter.agents.targets import HardTargetSettings
from canter.core.settings import settings_of
from canter.envs.probes import Recall
from canter.runs.settings import RunSettings

# An algorithm gets those of these settings that apply to it.
TINY = {
    "progress": False,
    "eval_every_steps": 0,
    "compile": "off",
    "threads": 1,
    "num_envs": 4,
    "hidden": (32,),
    "batch_size": 32,
    "lr": "1e-2:0",
    "rollout_steps": 8,
    "epochs": 2,
    "replay_capacity": 4_000,
    "warmup_steps": 48,
    "update_every_steps": 4,
    "critic_hidden": None,
    "epsilon": "1:0.2@50%",
    "memory_size": 16,
    "sequence_steps": 4,
    "burn_in_steps": 1,
    "acting_quantiles": 8,
}
HARD, SOFT = {"target_every_steps": 32}, {"tau": 0.1}  # Each algorithm keeps its own kind of target.

# What one algorithm needs in every test, whatever the test asks for.
OFTEN = {"rollout_steps": 2}  # With one update on each rollout, it takes short ones to get as many as the others.
OFF_POLICY = ("off-pac", "emphatic-ac", "geoff-pac", "cof-pac")
OVERRIDES = {
    "q-learning": {"lr": 0.5, "rollout_steps": 1},
    "naive-q": OFTEN,
    "nstep-dqn": OFTEN,
    "a2c": OFTEN,
    "option-critic": OFTEN | {"activation": "tanh"},  # ReLUs without biases learn nothing from a probe's lone zero.
    "iqn": {"hidden": (32, 32)},  # The first is the trunk.
    # A bias before a batch norm can have no true gradient, and Adam would make whole steps of the rounding.
    "crossq": {"optimizer_eps": 1e-4},
    "droq": {"updates_per_round": 2},
    "quota": OFTEN | {"quantiles": 4, "options": 2, "option_ending": 0.3},
    "quota-continuous": {"quantiles": 4, "options": 2},
    "ace": {"hidden": (32, 32), "actors": 2},  # The first is the latent state.
    "mrq": {"target_every_updates": 8, "model_updates": 8, "model_steps": 2, "model_lr": "1e-2:0"},
    "ppo-fhtd": {"horizon": 8},
    **{name: {"activation": "tanh"} for name in OFF_POLICY},
}

# The options that no algorithm's defaults switch on.
VARIANTS = {
    "sac-priorities": ("sac", {"n_step": 3, "priority_exponent": 0.5}),
    "td3-priorities": ("td3", {"n_step": 3, "priority_exponent": 0.5}),
    "td3-pink": ("td3", {"noise": "pink"}),
    "sac-pink": ("sac", {"noise": "pink"}),
    "sunrise-pink": ("sunrise", {"noise": "pink"}),
    "ppo-pink": ("ppo", {"noise": "pink"}),
    "ddpg-ou": ("ddpg", {"noise": "ou", "noise_std": "0.5:0.1"}),
    "tqc-priorities": ("tqc", {"n_step": 3, "priority_exponent": 0.5}),
    "sac-hard-targets": ("sac", {"target_every_steps": 32, "layer_norm": True}),
    "dqn-munchausen-soft-targets": ("dqn", {"munchausen": True, "tau": 0.1}),
    "qr-dqn-munchausen": ("qr-dqn", {"munchausen": True}),
    "crossq-renormalised": ("crossq", {"renorm_after_batches": 2}),
    "sunrise-random": ("sunrise", {"exploration": "random", "evaluation": "random", "disagreement": "each-action"}),
    "ppo-risk-averse": ("ppo", {"risk_aversion": 0.5, "risk_window": 20}),
    "ppo-icm": ("ppo", {"curiosity": "icm"}),
    "ppo-rnd": ("ppo", {"curiosity": "rnd"}),
    "sac-rnd": ("sac", {"curiosity": "rnd"}),
    "td3-random": ("td3", {"random_steps": "all"}),
    "sac-discrete-priorities": ("sac", {"n_step": 3, "priority_exponent": 0.5}),
    "dac-a2c": ("dac", {"base": "a2c"}),
    "ace-alt-latent": ("ace", {"train_actors": "chosen", "train_model": "latent", "depth": 2, "noise": "ou"}),
    "res-ddpg": ("bi-res-ddpg", {"residual_form": "target-online"}),
    "ppo-td-ex": ("ppo-td", {"extra_transitions": 2, "advantage_gamma": 1}),
    "ppo-shared": ("ppo", {"shared": True, "clip_value": True, "return_lambda": 1, "normalize_advantage": "rollout"}),
    "ppo-stop": ("ppo", {"target_kl": 1e-5}),
    "ppo-skip-actor": ("ppo", {"target_kl": 1e-5, "critic_lr": 2e-3, "kl_mode": "skip-actor"}),
}


class WhollyCompiled(canter.Callback):
    """Every compiled run of the suite also shows that no method ran eagerly, and no operation was left to PyTorch."""

    def on_end(self, training):
        accelerator = training.engine.accelerator
        assert accelerator.fallbacks == []
        assert [str(program) for program in accelerator.programs if getattr(program, "left_to_pytorch", [])] == []


class Recaller:
    """A teacher for Recall."""

    def __init__(self, continuous):
        self.continuous, self.cue = continuous, 0

    def reset(self):
        self.cue = None

    def __call__(self, obs, mask=None):
        if self.cue is None:
            self.cue = obs["cue"] - 1 if isinstance(obs, dict) else int(obs[0] > 0)
        if self.continuous:
            return np.array([self.cue - 0.5], np.float32)
        return self.cue if mask is None or mask[self.cue] else int(np.argmax(mask))


@dataclass(frozen=True)
class Subject:
    name: str
    continuous: bool  # The kind of action that the probes offer it.
    variant: str | None = None

    def __str__(self):
        return self.variant or (f"{self.name}-continuous" if self.continuous and self.takes == "any" else self.name)

    @property
    def takes(self):
        return ALGORITHMS[self.name].takes

    @property
    def tabular(self):
        return ALGORITHMS[self.name].sees == "discrete"

    @property
    def settings_class(self):
        return ALGORITHMS[self.name].load().Settings

    def applicable(self, wishes):
        """Those that the algorithm has, and that the others do not leave without effect."""
        settings_class = self.settings_class
        own = {name: value for name, value in wishes.items() if name in settings_of(settings_class)}
        usable = (own.keys() - settings_class(**own).inapplicable().keys()) | settings_of(RunSettings).keys()
        return {name: value for name, value in wishes.items() if name in usable}

    def has(self, setting, value):
        return setting in self.applicable({setting: value})

    def settings(self, **wishes):
        fixed = OVERRIDES.get(self.name, {}) | (VARIANTS[self.variant][1] if self.variant else {})
        targets = HARD if issubclass(self.settings_class, HardTargetSettings) else SOFT
        return self.applicable(TINY | targets | wishes | fixed) | fixed

    def train(self, env, *, callbacks=(), **wishes):
        wishes = ({"teacher": Recaller(self.continuous)} if self.name == "bc" else {}) | wishes
        is_cloned = self.name != "bc" and (
            "teacher" in wishes or issubclass(self.settings_class, canter.RolloutSettings)
        )
        settings = self.settings(
            **{name: each for name, each in wishes.items() if is_cloned or name != "cloning_updates"}
        )
        checks = [WhollyCompiled()] if settings["compile"] == "on" else []
        with without_curve():
            return canter.train(self.name, env, callbacks=[*callbacks, *checks], **settings)

    def train_with_everything(self, **wishes):
        """A few updates with nested observations, masks, both kinds of memory and evaluation."""
        features = {"memory": "gru", "frame_stack": 2, "eval_every_steps": 64, "eval_episodes": 2}
        short = {"steps": 160, "update_every_steps": 16, "log_every_steps": 48, "replay_capacity": 100}
        return self.train(self.recall(), **features | short | wishes)

    def probe(self, probe, *args, **kwargs):
        """What makes the probe, with observations that this algorithm can see."""
        return functools.partial(*([rounded] if self.tabular else []), probe, *args, **kwargs)

    def recall(self, delay=2, **kwargs):
        return self.probe(Recall, delay, self.continuous, **kwargs)

    def sees(self, obs):
        return in_halves(obs) if self.tabular else obs


def without_curve():
    """The figure, which no algorithm has a part in, would take a third of a short run."""
    return mock.patch("canter.training.wrap_up.draw_curve", lambda path, *_, **__: path.touch())


def subjects(names, both_kinds):
    """An algorithm that takes any action meets discrete ones, and with `both_kinds` continuous ones too."""
    kinds = {"discrete": [False], "continuous": [True], "any": [False, True] if both_kinds else [False]}
    return [Subject(name, continuous) for name in names for continuous in kinds[ALGORITHMS[name].takes]]


def variants():
    def is_continuous(variant, name, settings):
        of_sac = name == "sac" and "discrete" not in variant
        return of_sac or "noise" in settings or ALGORITHMS[name].takes == "continuous"

    return [Subject(name, is_continuous(variant, name, own), variant) for variant, (name, own) in VARIANTS.items()]


def rounded(probe, *args, **kwargs):
    """The probe with each number of its observations, which all lie in [-1, 1], as one of five categories."""
    env = probe(*args, **kwargs)
    return gymnasium.wrappers.TransformObservation(env, in_halves, _space_in_halves(env.observation_space))


def in_halves(obs):
    if isinstance(obs, dict):
        return {key: in_halves(member) for key, member in obs.items()}
    if isinstance(obs, tuple):
        return tuple(map(in_halves, obs))
    return np.rint(2 * obs).astype(np.int64) if np.asarray(obs).dtype.kind == "f" else obs


def _space_in_halves(space):
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _space_in_halves(member) for key, member in space.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_space_in_halves, space))
    if isinstance(space, spaces.Box):
        return spaces.MultiDiscrete(np.full(space.shape, 5), start=np.full(space.shape, -2))
    return space
