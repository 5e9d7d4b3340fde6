"""With the user's ordinary Python, a resumed run is the unbroken one, and a loaded policy is the live one."""

import collections
import dataclasses
import math
import random
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from games import Crowd
from outcomes import StopAt, assert_same_run, no_stray_warnings, stored_policy
from quick import At
from torch import nn
from torch.nn.utils import prune
from torch.optim import swa_utils

import canter
from canter.agents import DQN, PPO
from canter.runs.folder import Ledger
from canter.state.code import name_of
from canter.state.tracked import unpack, with_notes

pytestmark = no_stray_warnings

QUIET = {"steps": 96, "hidden": (8,), "compile": "off", "progress": False, "eval_every_steps": 0, "preset": "none"}
REPLAY = {"warmup_steps": 16, "batch_size": 8, "target_every_steps": 20}
ACTIVATIONS = [nn.Tanh, nn.ELU, nn.SiLU, nn.Softsign]
OBS = np.float32([[0.1, -0.2, 0.05, 0.3], [0, 0.4, -0.1, -0.5]])


def train(algorithm=DQN, out="run", env="CartPole-v1", **settings):
    own = REPLAY if issubclass(algorithm, DQN) else {"num_envs": 2, "rollout_steps": 8, "epochs": 1, "batch_size": 8}
    return canter.train(algorithm, env, out=out, **QUIET | own | settings)


def resumed(algorithm=DQN, made=dict, stop=56, **settings):
    """`made` gives the settings that hold state, anew for each call."""
    for out, stops in (("unbroken", []), ("run", [StopAt(stop)]), ("run", [])):
        given = made() | settings
        run = train(algorithm, out, **given | {"callbacks": [*given.get("callbacks", ()), *stops]})
    assert_same_run("unbroken", "run")
    return run


def shown(policy):
    return [{name: np.array(each).tolist() for name, each in policy.inspect(obs).items()} for obs in OBS], [
        policy(obs) for obs in OBS
    ]


def assert_loads(run, **code):
    assert shown(canter.load(run.path, **code)) == shown(run.policy)


class Features(nn.Module):
    """Random, running and annealed parts, none of which PyTorch knows of."""

    gain = 1.0

    def __init__(self, shapes):
        super().__init__()
        self.projection, self.mean, self.lock = torch.randn(4, 6), None, threading.Lock()
        self.layers = [nn.Linear(6, 6).requires_grad_(False)]
        self.register_buffer("phase", torch.rand(6), persistent=False)
        shift = torch.randn(6)
        self.shifted = lambda x: x + shift + self.phase

    def forward(self, leaves):
        x = leaves["obs"]
        if self.training and torch.is_grad_enabled():
            self.mean = x.mean(0) if self.mean is None else self.mean.lerp(x.mean(0), 0.1)
            self.gain *= 0.99
        x = x if self.mean is None else x - self.mean
        return self.layers[0](self.shifted(self.gain * x @ self.projection).sin())


class Restless(DQN):
    """Replaces its head by a deeper one, and its optimiser; explores by counts; and acts with a slow copy."""

    def __init__(self, *args):
        super().__init__(*args)
        self.rounds, self.noise, self.visits = 0, np.random.default_rng(3), collections.Counter()
        self.slow = canter.Target(self.q)

    def act(self, obs, random, greedy):
        if not greedy:
            self.visits["all"] += 1
        return canter.Decision((self.slow(obs) + torch.tensor([0, 0.1 * (self.visits["all"] % 3)])).argmax(-1))

    def inspect(self, obs):
        return {"slow": self.slow(obs), "q": self.q(obs)}

    def learn(self, experience):
        self.rounds += 1
        if self.rounds == 4:
            self.q.head = nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 2))
            self.q_target, self.slow = canter.Target(self.q), canter.Target(self.q)
            self.optimizer = self.make_optimizer(self.q.parameters(), self.settings.lr)
        self.slow.follow(self.noise.random())
        yield from super().learn(experience)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (DQN, {}),
        (DQN, {"asynchronous": True, "steps": 260}),
        (PPO, {"memory": "gru", "sequence_steps": 4, "curiosity": "icm"}),
    ],
)
@pytest.mark.long(but_first=True)
def test_an_encoder_of_plain_attributes(algorithm, settings):
    run = resumed(algorithm, stop=settings.get("steps", 96) * 2 // 3, encoder=Features, seed=2, **settings)
    assert_loads(run, encoder=Features)


@pytest.mark.parametrize("settings", [{}, {"asynchronous": True, "steps": 260}])
@pytest.mark.long(but_first=True)
def test_an_agent_that_rebuilds_itself(settings):
    run = resumed(Restless, stop=settings.get("steps", 96) * 2 // 3, seed=1, **settings)
    assert_loads(run, algorithm=Restless)
    assert run.agent.visits["all"] >= run.steps  # What the asynchronous actor counted has come back.


def test_targets_follow_plain_attributes_and_use_their_own():
    agent = train(encoder=Features).agent
    online, target = agent.q.body.encoder, agent.q_target.network.body.encoder
    online.layers[0].bias.add_(1), online.phase.add_(1)
    assert not torch.equal(online.shifted(0), target.shifted(0))
    agent.q_target.follow()
    leaves = {"obs": torch.tensor(OBS)}
    assert torch.equal(online.eval()(leaves), target(leaves))
    assert agent.double().q.body.encoder.layers[0].bias.dtype == online.projection.dtype == torch.float64


def test_a_new_run_starts_from_all_that_acting_reads():
    old = train(out="old", encoder=Features, seed=2)
    new = train(encoder=Features, seed=3, init_from="old", callbacks=[StopAt(2)])
    assert shown(new.policy) == shown(old.policy)
    assert torch.equal(new.agent.q_target.network.body.encoder.projection, old.agent.q.body.encoder.projection)


def test_layers_in_a_list_may_have_an_optimiser_in_a_dict_and_are_warned_of_without_one():
    class Listed(DQN):
        def __init__(self, *args):
            super().__init__(*args)
            self.models = [nn.Linear(1, 1)]
            self.trainers = {"model": torch.optim.Adam(self.models[0].parameters())}

        def learn(self, experience):
            self.models[0](torch.ones(1)).sum().backward()
            self.trainers["model"].step()
            yield {"bias": self.models[0].bias.item()}

    class Forgotten(Listed):
        def __init__(self, *args):
            super().__init__(*args)
            self.models.append(nn.Linear(1, 1))

    resumed(Listed)
    with pytest.warns(canter.CanterWarning, match=r"models\[1\].weight has no optimiser.*nn.ModuleList"):
        train(Forgotten, "other")


def test_a_policy_holds_nothing_that_only_learning_keeps_and_no_path(tmp_path):
    class Hoarder(DQN):
        def __init__(self, *args):
            super().__init__(*args)
            self.history, self.log, self.rounds = [], (tmp_path / "private-name").open("w"), 0
            self.options = {"file": self.log.name, "bonus": 0.0}
            self.register_buffer("anchors", torch.zeros(8, 1, 4))

        def act(self, obs, random, greedy):
            self.latest = obs.leaves["obs"].clone()
            return canter.Decision((self.q(obs) + self.options["bonus"]).argmax(-1))

        def sample(self, experience):
            self.history.append(batch := super().sample(experience))
            self.anchors.copy_(self.history[0].obs.leaves["obs"])
            self.options["bonus"], self.rounds = self.rounds / 2, self.rounds + 1
            print(self.rounds, file=self.log, flush=True)
            return batch

    run = train(Hoarder)
    stored, (checkpoint,) = Path("run/policy.safetensors").read_bytes(), Path("run").glob("checkpoints/step-*96.*")
    for data in (run.agent.anchors, run.agent.latest, run.agent.history[3].obs.leaves["obs"]):
        assert (data.numpy().tobytes() in stored, data.numpy().tobytes() in checkpoint.read_bytes()) == (False, True)
    assert b"private-name" not in stored
    assert len((tmp_path / "private-name").read_text().split()) == run.agent.rounds
    loaded = canter.load("run", algorithm=Hoarder).agent
    assert (loaded.options["bonus"], loaded.rounds) == (run.agent.options["bonus"], run.agent.rounds)


def test_a_policy_holds_no_input_that_a_layer_keeps_for_inspection():
    class Keeping(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.mixing = None

        def forward(self, leaves):
            self.input = leaves["obs"]
            if self.mixing is None:
                self.mixing = torch.randn(4, 4)
            if self.training:
                self.gain = 1 + torch.rand(())
            self.features = self.input @ self.mixing
            return self.features * getattr(self, "gain", 1)

    assert_loads(train(encoder=Keeping, steps=24), encoder=Keeping)
    names = {place.rpartition(".")[2] for place in unpack(stored_policy("run").weights)}
    assert names & {"input", "features", "mixing", "gain"} == {"mixing", "gain"}


def test_what_acting_reads_by_a_computed_name_is_found_at_the_end():
    class Numbered(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.w0, self.secret, self.names = torch.randn(4, 4), torch.randn(4), ["w0"]

        def forward(self, leaves):
            return leaves["obs"] @ getattr(self, self.names[0])

    run = train(encoder=Numbered, seed=1, eval_every_steps=48, eval_episodes=1)
    with pytest.warns(canter.CanterWarning, match="may not act as it did"):
        canter.load("run", best=True, encoder=Numbered)
    assert_loads(run, encoder=Numbered)
    assert Ledger(Path("run/.canter-run")).owns(Path("run/policy.safetensors"))
    assert run.agent.q.body.encoder.secret.numpy().tobytes() not in Path("run/policy.safetensors").read_bytes()


@pytest.mark.parametrize("code", [{}, {"encoder": Features}])
def test_a_subclass_that_comes_to_act_otherwise_loses_its_stand_in(code):
    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    class Turning(DQN):
        def learn(self, experience):
            self.q.head.__class__ = Negated
            yield {}

    run = train(Turning, **code)
    with pytest.raises(canter.CanterError, match="algorithm="):
        canter.load("run", **code)
    assert_loads(run, algorithm=Turning, **code)


def test_a_team_with_masks_and_memory_is_stored_and_checked():
    class Projected(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.projection = torch.randn(sum(map(math.prod, shapes.values())), 4)

        def forward(self, leaves):
            return torch.cat([leaf.flatten(1) for leaf in leaves.values()], -1) @ self.projection

    run = train(env=Crowd, encoder=Projected, memory="gru", sequence_steps=2, seed=1, steps=40)
    loaded = canter.load("run", encoder=Projected)
    for seat in run.policy:
        assert torch.equal(*(each[seat].agent.q.body.encoder.projection for each in (loaded, run.policy)))


def test_a_policy_that_cannot_be_stored_refuses_to_load():
    class Shifting(canter.Callback):
        def on_end(self, training):
            training.agent.q.head.register_forward_hook(lambda layer, inputs, output: output + 1)

    with pytest.warns(canter.CanterWarning, match="will refuse to load.*_forward_hooks"):
        train(callbacks=[Shifting()])
    with pytest.raises(canter.CanterError, match="does not act as the policy that was trained"):
        canter.load("run")


def test_an_iterator_is_refused_at_the_start_and_later_does_not_cost_the_run():
    class Early(DQN):
        def __init__(self, *args):
            super().__init__(*args)
            self.plan = {"rates": (0.5**n for n in range(9))}

    class Late(DQN):
        def learn(self, experience):
            self.rates = iter([1, 2])
            yield from super().learn(experience)

    with pytest.raises(canter.CanterError, match=r"generator in Early's self.plan\['rates'\]"):
        train(Early)
    with pytest.warns(canter.CanterWarning, match="Late's self.rates, so a resume will not be exact"):
        train(Late, callbacks=[StopAt(40)])
    with pytest.warns(canter.CanterWarning) as caught:
        assert train(Late).steps == 96
    assert "not exact: Late's self.rates" in str(caught[0].message)


@pytest.mark.parametrize("kind", [threading.local, type("Mine", (threading.local,), {})])
def test_a_thread_local_is_refused_at_the_start(kind):
    class Early(DQN):
        def __init__(self, *args):
            super().__init__(*args)
            self.notes = kind()

    with pytest.raises(canter.CanterError, match=r"threading.local in Early's self.notes"):
        train(Early)


def test_a_thread_local_that_comes_later_is_warned_of():
    class Late(DQN):
        def learn(self, experience):
            self.notes = threading.local()
            yield from super().learn(experience)

    with pytest.warns(canter.CanterWarning, match="Late's self.notes, so a resume will not be exact"):
        train(Late, steps=24)


def test_settings_made_from_an_agents_own_are_refused_with_the_remedy():
    class Replacing(DQN):
        def learn(self, experience):
            assert dataclasses.replace(self.given_settings, batch_size=4).batch_size == 4
            self.settings = dataclasses.replace(self.settings, batch_size=4)
            yield from super().learn(experience)

    with pytest.raises(canter.CanterError, match=r"schedules as tensors.*replace\(self.given_settings"):
        train(Replacing)


def test_an_edited_constant_stands_and_a_drawn_one_is_kept():
    def with_weight(weight):
        class Weighted(DQN):
            def __init__(self, *args):
                super().__init__(*args)
                self.weight, self.drawn = weight, np.random.default_rng().random()

        return Weighted

    first = train(with_weight(1), callbacks=[StopAt(40)]).agent
    second = train(with_weight(2), allow_code_change=True).agent
    assert (second.weight, second.drawn) == (2, first.drawn)


def test_a_shaping_object_and_a_callback_keep_their_attributes():
    class Fading:
        calls = 0

        def __call__(self, batch):
            self.calls += 1
            return batch.reward + 1 / self.calls

    class Shrinking(canter.Callback):
        def __init__(self):
            self.updates, self.bias, self.seen = 0, None, []

        def on_update(self, training, metrics):
            self.updates += 1
            self.seen.append(training.step)
            self.bias = training.agent.q.head.bias if self.bias is None else self.bias
            self.bias.data *= 1 - 1 / (1 + self.updates)

    made = []
    resumed(made=lambda: made.append(Shrinking()) or {"reward_shaping": Fading(), "callbacks": made[-1:]})
    assert made[-1].seen[0] > 56  # What it only gathers is its own.


def test_a_callback_that_stopped_the_run_by_its_count_starts_afresh():
    class Slice(canter.Callback):
        steps = 0

        def on_step(self, training):
            self.steps += 1
            if self.steps >= 30:
                training.stop()

    assert [train(callbacks=[Slice()], num_envs=1).steps for _ in range(2)] == [30, 60]


SCRIPT = """
import sys, numpy as np, torch, canter

ROUNDS, LOG = 0, []
MIXING = torch.eye(4)

class Encoder(torch.nn.Module):
    scale = 1.0

    def __init__(self, shapes):
        super().__init__()

    def forward(self, leaves):
        return self.scale * leaves["obs"] @ MIXING

class Agent(canter.agents.DQN):
    def learn(self, experience):
        global ROUNDS
        ROUNDS += 1
        LOG.append(ROUNDS)
        Encoder.scale *= 1 + 1 / ROUNDS
        MIXING[0, 1] += 0.1
        yield from super().learn(experience)
"""


def test_globals_and_class_attributes_reach_a_new_process():
    def fresh():
        exec(SCRIPT, scope := {"__name__": "script"})
        return scope

    for out, stops in (("unbroken", []), ("run", [StopAt(56)]), ("run", [])):
        scope = fresh()
        run = train(scope["Agent"], out, encoder=scope["Encoder"], callbacks=stops)
    assert_same_run("unbroken", "run")
    assert scope["LOG"][0] > 1
    assert_loads(run, encoder=fresh()["Encoder"])


def test_policies_of_one_class_act_side_by_side_and_change_no_variable():
    exec(SCRIPT, scope := {"__name__": "script"})
    encoder, runs, expected = scope["Encoder"], [], []
    for out in ("first", "second"):
        runs.append(train(scope["Agent"], out, encoder=encoder, steps=32))
        expected.append(shown(runs[-1].policy))
    encoder.scale, scope["MIXING"] = 0.0, torch.zeros(4, 4)
    loaded = [canter.load(run.path, encoder=encoder) for run in runs]
    assert list(map(shown, loaded)) == [shown(run.policy) for run in runs] == expected
    assert expected[0] != expected[1]
    assert (encoder.scale, scope["MIXING"].any()) == (0, False)


def test_a_policy_keeps_the_constants_of_its_run_and_a_shared_object_is_left_alone():
    options = types.SimpleNamespace(shift=0.0)

    class Swept(nn.Module):
        gain = 1

        def __init__(self, shapes):
            super().__init__()
            self.options, self.device = options, torch.device("cpu")

        def forward(self, leaves):
            return self.gain * leaves["obs"].to(self.device) + self.options.shift

    Swept.gain, options.shift = 2, 0.5
    expected = shown(train(encoder=Swept, steps=32).policy)
    Swept.gain, options.shift = 3, 0.25
    assert shown(canter.load("run", encoder=Swept)) == expected
    assert (Swept.gain, options.shift) == (3, 0.25)
    assert "self.q.body.encoder.device" not in unpack(stored_policy("run").weights)


def test_loading_during_a_run_leaves_the_run_alone():
    def scored(out, callbacks):
        exec(SCRIPT, scope := {"__name__": "script"})
        return train(scope["Agent"], out, encoder=scope["Encoder"], callbacks=callbacks(scope["Encoder"]))

    expected, found = shown(scored("unbroken", lambda encoder: []).policy), []
    scored("run", lambda encoder: [At(64, lambda _: found.append(shown(canter.load("unbroken", encoder=encoder))))])
    assert found == [expected]
    assert_same_run("unbroken", "run")


@pytest.mark.parametrize("is_seeded", [True, False])
def test_what_a_constructor_picks_at_random_is_picked_again(is_seeded):
    class Picked(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            source = random if is_seeded else random.Random()
            self.names = source.choices(["sin", "tanh", "atan"], k=8)
            self.functions = source.choices([torch.sin, torch.tanh, lambda x: 2 * x], k=8)
            width, self.token = random.randrange(3, 99), Path.cwd().name
            self.layers = nn.Sequential(nn.Linear(4, width), *(each() for each in random.sample(ACTIVATIONS, 3)))

        def forward(self, leaves):
            x = self.layers(leaves["obs"]) * bool(self.token)
            for name, function in zip(self.names, self.functions, strict=True):
                x = function(getattr(torch, name)(x))
            return x

    before = shown(train(encoder=Picked, steps=32, callbacks=[StopAt(8)]).policy)
    assert shown(train(encoder=Picked, steps=32, callbacks=[StopAt(12)]).policy) == before  # Neither has learned yet.
    assert_loads(train(encoder=Picked, steps=32), encoder=Picked)
    assert Path.cwd().name.encode() not in Path("run/policy.safetensors").read_bytes()


@pytest.mark.parametrize("is_late", [False, True])
def test_a_moving_average_and_a_pruned_layer(is_late):
    class Averaged(DQN):
        def __init__(self, *args):
            super().__init__(*args)
            self.average = None if is_late else self.make_average()

        def make_average(self):
            return swa_utils.AveragedModel(self.q.body, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7))

        def learn(self, experience):
            if experience.crossed(24):
                prune.l1_unstructured(self.q.head, "weight", 0.1)
            yield self.update(self.sample(experience), experience.random)
            self.average = self.average or self.make_average()
            self.average.update_parameters(self.q.body)

        def inspect(self, obs):
            return {"q": self.q.head(self.average(obs))}

    assert_loads(resumed(Averaged, update_every_steps=8), algorithm=Averaged)


def test_a_mask_of_gradients_that_comes_and_goes():
    class Sparse(DQN):
        handle = None

        def learn(self, experience):
            if experience.crossed(24):
                if self.handle:
                    self.handle.remove()
                mask = torch.rand(2, 8) > 0.5
                self.handle = self.q.head.weight.register_hook(lambda grad: grad * mask)
            yield from super().learn(experience)

    assert_loads(resumed(Sparse, update_every_steps=4))


def test_state_in_defaults_functions_descriptors_and_new_class_attributes():
    def made():
        def total(x, kept=[]):  # noqa: B006
            kept.append(x)
            return sum(kept)

        def tick():
            tick.count = getattr(tick, "count", 0) + 1
            return tick.count

        class Fading:
            value = 2.0

            def __get__(self, agent, owner):
                self.value *= 0.9 if agent else 1
                return self.value

        class Shifted(DQN):
            weight = Fading()

            def target(self, batch, seen=[]):  # noqa: B006
                seen.append(1)
                type(self).calls = getattr(self, "calls", 0) + 1
                sign = (-1) ** (tick() // 3)
                return super().target(batch) * sign * self.weight + math.sin(total(0.3) + len(seen) + self.calls) - 1

        return Shifted

    for out, stops in (("unbroken", []), ("run", [StopAt(56)]), ("run", [])):
        train(made(), out, callbacks=stops, loss="squared")
    assert_same_run("unbroken", "run")


def test_an_optimiser_that_wraps_another_which_gets_a_hook():
    class Skipping(torch.optim.Optimizer):
        def __init__(self, base):
            self.base, self.calls, self.state = base, 0, collections.defaultdict(dict)
            self.param_groups, self.defaults = base.param_groups, base.defaults

        def step(self):
            self.calls += 1
            if self.calls % 3:
                self.base.step()

    def shrink(optimizer, args, kwargs):
        optimizer.param_groups[0]["params"][0].data.mul_(0.9)

    class Wrapped(DQN):
        def make_optimizer(self, parameters, lr):
            return Skipping(torch.optim.Adam(parameters, lr))

        def learn(self, experience):
            if experience.updates == 2:
                self.optimizer.inner.base.register_step_post_hook(shrink)
            yield from super().learn(experience)

    resumed(Wrapped, update_every_steps=4)


def test_a_long_table_is_in_the_policy_only_if_acting_reads_it():
    class Remembering(DQN):
        def learn(self, experience):
            self.table, self.history = dict.fromkeys(range(300), experience.step), [[0.625]] * 300
            yield {}

        def inspect(self, obs):
            return {"entry": torch.tensor([self.table[7]])}

    run = train(Remembering, steps=24)
    assert_loads(run, algorithm=Remembering)
    assert "self.history" not in unpack(stored_policy("run").weights)
    assert run.policy.agent.history == run.agent.history


def test_a_plain_list_of_layers_is_compiled():
    class Listed(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.stages = [nn.Dropout(), nn.ReLU()]

        def forward(self, leaves):
            return self.stages[1](self.stages[0](leaves["obs"]))

    assert_loads(train(encoder=Listed, compile="on", steps=24), encoder=Listed)


def test_layers_in_a_plain_list_act_in_evaluation_mode():
    modes = set()

    class Noting(nn.Module):
        def forward(self, x):
            modes.add((self.training, torch.is_grad_enabled()))
            return x

    class Listed(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.stages = {"last": [nn.Dropout(), nn.Sequential(Noting())]}

        def forward(self, leaves):
            return self.stages["last"][1](self.stages["last"][0](leaves["obs"]))

    assert_loads(train(PPO, encoder=Listed), encoder=Listed)
    assert modes == {(True, True), (False, False)}


def test_features_from_numpys_global_generator_repeat_by_seed_and_may_be_shared_with_a_global():
    table = torch.randn(4)

    class Drawn(nn.Module):
        def __init__(self, shapes):
            super().__init__()
            self.gain, self.table = np.random.rand(), table

        def forward(self, leaves):
            return self.gain * leaves["obs"] * self.table + table

    class Subclass(DQN):
        pass

    assert_loads(resumed(Subclass, encoder=Drawn), encoder=Drawn)


def test_a_file_that_lacks_a_random_tensor_says_so():
    train(encoder=Features, seed=1)
    stored = stored_policy("run")
    weights = {name: array for name, array in stored.weights.items() if not name.startswith("$")}
    dataclasses.replace(stored, weights=weights).write(Path("older.safetensors"))
    with pytest.warns(canter.CanterWarning, match="may not act as it did.*encoder"):
        canter.load("older.safetensors", encoder=Features)


def never_called(*args):
    raise AssertionError


def test_a_file_cannot_have_a_function_or_a_constructor_called(tmp_path, monkeypatch):
    class Own(DQN):
        def target(self, batch):
            return super().target(batch)

    (tmp_path / "planted.py").write_text("raise AssertionError")
    monkeypatch.syspath_prepend(tmp_path)
    stored = stored_policy(train(Own).path)
    places = {
        "self": {"kind": "object", "name": "", "attributes": ["carry_shapes", "act"], "transient": []},
        "self.carry_shapes": {"kind": "code", "name": "never_called"},
        "self.act": {"kind": "object", "name": "functools:partial"},
        "self.act.func": {"kind": "code", "name": name_of(DQN.Settings)},
        "self.act.args": {"kind": "value", "value": ["tuple"]},
        "self.act.keywords": {"kind": "object", "name": "builtins:dict", "keys": ["encoder"], "values": ["planted:N"]},
    }
    dataclasses.replace(stored, weights=with_notes(stored.weights, places=places)).write(Path("crafted.safetensors"))
    with pytest.warns(canter.CanterWarning, match="lacks self.act"):
        assert canter.load("crafted.safetensors", algorithm=Own)(OBS[0]) in (0, 1)


def test_a_file_cannot_write_into_a_module_or_a_function_of_a_library():
    class Own(DQN):
        def __init__(self, *args):
            super().__init__(*args)
            self.maths, self.squash = math, None

    stored = stored_policy(train(Own, steps=24).path)
    places = {
        "self.maths": {"kind": "code", "name": "math", "attributes": ["planted"]},
        "self.squash": {"kind": "code", "name": name_of(nn.functional.relu), "attributes": ["planted"]},
    } | {f"self.{name}.planted": {"kind": "value", "value": 3} for name in ("maths", "squash")}
    dataclasses.replace(stored, weights=with_notes(stored.weights, places=places)).write(Path("crafted.safetensors"))
    assert canter.load("crafted.safetensors", algorithm=Own).agent.squash is nn.functional.relu
    assert [hasattr(each, "planted") for each in (math, nn.functional.relu)] == [False, False]
