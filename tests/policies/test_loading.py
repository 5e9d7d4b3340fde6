import copy
import dataclasses
import shutil
import sys
from typing import Any

import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium import spaces
from torch import nn

import canter
from canter.agents import DQN
from canter.agents.building import build_agent
from canter.core.errors import FormatError, SettingError
from canter.envs.codec.codec import Codec
from canter.envs.options import EnvOptions
from canter.policies.fine_tuning import init_from
from canter.policies.weights import learned_weights, whole_state
from canter.runs import files
from canter.runs.policy_file import PolicyFile

OBS = np.random.default_rng(0).uniform(-5, 5, (20, 3)).astype(np.float32)


def behaviour(policy):
    policy.reset()
    return [(policy(obs), {name: np.array(v).tolist() for name, v in policy.inspect(obs).items()}) for obs in OBS]


@pytest.fixture(scope="module")
def run(train_briefly):
    return train_briefly("dqn", hidden=(8, 8))


@pytest.fixture
def tree(run):
    return files.load_tree(run.path / "policy.safetensors", "policy")


@pytest.fixture
def crafted(tmp_path):
    """Writes any tree as a policy file with a valid checksum."""

    def write(tree):
        files.save_tree(tmp_path / "crafted.safetensors", tree, "policy")
        return tmp_path / "crafted.safetensors"

    return write


def test_a_lone_file_is_the_whole_policy(run, tmp_path):
    lone = shutil.copy(run.path / "policy.safetensors", tmp_path / "renamed")
    generator = torch.get_rng_state()
    assert behaviour(canter.load(lone)) == behaviour(run.policy)
    assert torch.equal(torch.get_rng_state(), generator)


def test_best_is_the_best_evaluated_policy(train_briefly, run):
    evaluated = train_briefly("ppo", env="CartPole-v1", steps=96, lr=0.1, eval_every_steps=16, eval_episodes=1)
    scores = evaluated.metrics.dropna(subset="eval_return")
    best = PolicyFile.read(evaluated.path / "policy-best.safetensors")
    assert best.step == scores["step"][scores["eval_return"] == scores["eval_return"].max()].max() < 96
    np.testing.assert_equal(learned_weights(canter.load(evaluated.path, best=True).agent), best.weights)
    with pytest.raises(canter.CanterError, match="never evaluated"):
        canter.load(run.path, best=True)


class MDQN(DQN):
    class Settings(DQN.Settings):
        bonus: float = 0.9
        temperature: float = 0.03

    def target(self, batch):
        t = self.settings.temperature
        log_prob = (self.q_target(batch.obs) / t).log_softmax(-1).gather(-1, batch.action[..., None])[..., 0]
        next_value = t * (self.q_target(batch.next_obs) / t).logsumexp(-1)
        return batch.reward + self.settings.bonus * (t * log_prob).clamp(-1, 0) + batch.discount * next_value


class OtherOptimizer(DQN):
    def make_optimizer(self, parameters, lr):
        return torch.optim.RMSprop(parameters, lr=0.01)


class OwnState(DQN):
    class Settings(DQN.Settings):
        curiosity: canter.Schedule = canter.Schedule("1:0")

    def __init__(self, spaces, settings):
        super().__init__(spaces, settings)
        self.model = nn.Linear(3, 3)
        self.register_buffer("visits", torch.zeros(4))


class OtherHead(DQN):
    def make_head(self, features, actions):
        class Negated(nn.Linear):
            def forward(self, x):
                return -super().forward(x)

        return Negated(features, actions)


class OtherAct(DQN):
    def act(self, obs, random, greedy):
        return canter.Decision(self.q(obs).argmin(-1))


class OtherBody(DQN):
    def make_body(self, *args, **kwargs):
        body = super().make_body(*args, **kwargs)
        body.hidden[1] = nn.Sigmoid()
        return body


class OtherConstant(DQN):
    def __init__(self, spaces, settings):
        super().__init__(spaces, settings)
        self.q.body.inputs.leaves[0].convert.value.add_(1)


class FromScratch(canter.Agent):
    takes = "discrete"

    class Settings(canter.ReplaySettings):
        pass

    def __init__(self, spaces, settings):
        super().__init__(spaces, settings)
        self.body = self.make_body(hidden=(spaces.combinations,))

    def act(self, obs, random, greedy):
        return canter.Decision(self.body(obs).argmax(-1))

    def learn(self, experience):
        yield {}


class Net(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(shapes["obs"][0], 6), nn.BatchNorm1d(6), nn.Dropout(0.5))

    def forward(self, leaves):
        return self.layers(leaves["obs"])


@pytest.mark.parametrize("algorithm", [MDQN, OtherOptimizer, OwnState])
def test_a_subclass_that_leaves_acting_alone_loads_without_its_code(train_briefly, algorithm):
    run = train_briefly(algorithm)
    policy = canter.load(run.path)
    assert type(policy.agent) is DQN
    assert behaviour(policy) == behaviour(run.policy)


@pytest.mark.parametrize("algorithm", [OtherHead, OtherAct, OtherBody, FromScratch])
def test_a_subclass_that_acts_otherwise_must_be_named_again(train_briefly, algorithm):
    run = train_briefly(algorithm)
    with pytest.raises(SettingError, match=rf"{algorithm.__name__}.*algorithm=\.\.\."):
        canter.load(run.path)
    assert behaviour(canter.load(run.path, algorithm=algorithm)) == behaviour(run.policy)


def test_a_table_among_the_settings_comes_back_with_its_types(train_briefly):
    class WithTable(OtherAct):
        class Settings(DQN.Settings):
            options: dict[str, Any] = dataclasses.field(default_factory=dict)

    options = {"sizes": (4, 2), "limit": None, "by_level": {1: 0.5}}
    run = train_briefly(WithTable, options=options)
    assert canter.load(run.path, algorithm=WithTable).agent.settings.options == options


def test_a_changed_constant_that_no_file_stores_needs_the_code(train_briefly):
    with pytest.raises(SettingError, match="OtherConstant"):
        canter.load(train_briefly(OtherConstant, spaces.Discrete(3)).path)


def test_an_encoder_must_be_named_again_and_acts_in_evaluation_mode(train_briefly, run):
    own = train_briefly("dqn", encoder=Net)
    with pytest.raises(SettingError, match=r"Net.*encoder=\.\.\."):
        canter.load(own.path)
    in_training = canter.Policy(own.agent.train(), own.policy.codec)
    assert behaviour(canter.load(own.path, encoder=Net)) == behaviour(own.policy) == behaviour(in_training)
    assert own.agent.q.body.encoder.training
    with pytest.raises(SettingError, match="not made with"):
        canter.load(run.path, encoder=Net)


def fresh_agent(run, **changes):
    return build_agent(DQN, run.agent.spaces, dataclasses.replace(run.agent.given_settings, **changes), seed=9)


def test_init_from_copies_weights_and_normalisers_and_nothing_else(run):
    init_from(agent := fresh_agent(run), run.policy.codec, str(run.path))
    before, after = whole_state(run.agent), whole_state(agent)
    copied = [name for name in before if name.startswith(("q.", "obs_statistics.", "reward_scale."))]
    np.testing.assert_equal([after[name] for name in copied], [before[name] for name in copied])
    torch.testing.assert_close(agent.q_target.network.state_dict(), agent.q.state_dict(), rtol=0, atol=0)
    assert (after["optimizer.count"], after["scheduled.epsilon_now"]) == (0, 1)

    init_from(unscaled := fresh_agent(run, normalize_reward=False), run.policy.codec, str(run.path))
    assert unscaled.reward_scale.divisor == 1 != agent.reward_scale.divisor


def test_a_run_starts_from_anothers_weights(train_briefly, run):
    second = train_briefly("dqn", hidden=(8, 8), init_from=str(run.path), seed=1, lr=0)
    assert torch.equal(second.agent.q.head.weight, run.agent.q.head.weight)


@pytest.mark.parametrize(
    "change", [{"hidden": (8,)}, {"hidden": (8, 9)}, {"activation": "elu"}, {"normalize_obs": False}, {"memory": "gru"}]
)
def test_init_from_refuses_a_misfit(run, change):
    with pytest.raises(SettingError, match="does not fit"):
        init_from(fresh_agent(run, **change), run.policy.codec, str(run.path))


@pytest.mark.parametrize("algorithm", ["dqn", OtherOptimizer])
def test_a_clone_is_equal_and_trains_its_own_weights(train_briefly, algorithm):
    agent = train_briefly(algorithm).agent
    clone, before = agent.clone(), copy.deepcopy(whole_state(agent))
    np.testing.assert_equal(whole_state(clone), before)

    def learn(agent):
        agent.settings.lr.fill_(0.5)
        agent.optimizer.step(agent.q.head.weight.sum())
        agent.q_target.follow()

    learn(clone)
    np.testing.assert_equal(whole_state(agent), before)
    assert not torch.equal(clone.q_target.network.head.weight, agent.q.head.weight)
    learn(agent)
    np.testing.assert_equal(whole_state(clone), whole_state(agent))


@pytest.mark.parametrize(
    ("entries", "settings", "loads"),
    [
        ({"algorithm": "planted:Agent", "stand_in": "planted:Agent"}, {}, False),
        ({"code": {"encoder": "planted:Net"}}, {"encoder": "planted:Net"}, False),
        ({}, {"encoder": "planted.py:Net", "wrappers": ["planted:wrap"], "eval_env": "planted:Env-v0"}, True),
        ({"algorithm": "planted:Agent", "env": "planted:Env-v0", "env_is_id": True}, {}, True),
    ],
)
def test_a_module_that_a_file_names_is_never_imported(
    run, tree, crafted, tmp_path, monkeypatch, entries, settings, loads
):
    (tmp_path / "planted.py").write_text("open(__file__ + '.ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    path = crafted(tree | entries | {"settings": tree["settings"] | settings})
    if loads:
        assert behaviour(canter.load(path)) == behaviour(run.policy)
    else:
        with pytest.raises(SettingError, match="never runs code that a stored file names"):
            canter.load(path)
    assert "planted" not in sys.modules
    assert not (tmp_path / "planted.py.ran").exists()


@pytest.mark.parametrize("algorithm", [None, MDQN])
@pytest.mark.parametrize(
    ("settings", "leaf", "action"),
    [
        ({"hidden": [10**12]}, {}, {}),
        ({"hidden": [65_536] * 64}, {}, {}),
        ({"hidden": [8] * 10_000}, {}, {}),
        ({"frame_stack": 10**9}, {}, {}),
        ({"memory": "lstm", "memory_size": 65_536}, {}, {}),
        ({}, {"kind": "category", "dtype": "int64", "shape": [], "sizes": [2**60], "starts": [0]}, {}),
        ({"frame_stack": 256}, {"kind": "image", "dtype": "uint8", "shape": [4096, 4096], "bounds": [0, 255]}, {}),
        ({}, {"kind": "image", "dtype": "uint8", "shape": [10**6, 10**6]}, {}),
        ({}, {}, {"sizes": [2**24]}),
        ({}, {}, {"shape": [4001], "sizes": [10**5] + [1] * 4000, "starts": [0] * 4001, "dtype": "int64"}),
    ],
)
def test_absurd_sizes_are_refused_without_allocating(tree, crafted, algorithm, settings, leaf, action):
    tree["settings"] |= settings
    tree["spaces"]["observation"][0] |= leaf
    tree["spaces"]["action"] |= action

    class Largest(torch.overrides.TorchFunctionMode):
        numbers = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.numbers = max(self.numbers, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Largest() as largest, pytest.raises(canter.CanterError, match=r"absurd|far larger|Cannot load"):
        canter.load(crafted(tree), algorithm=algorithm)
    assert largest.numbers < 2**20


def test_a_small_network_on_large_pictures_is_not_taken_for_absurd(tree, crafted, run):
    pictures = spaces.Box(0, 255, (480, 480, 3), np.uint8)
    codec = Codec.from_spaces(pictures, spaces.Discrete(2), EnvOptions(), masked=False)
    agent = build_agent(DQN, codec.spaces, dataclasses.replace(run.agent.given_settings, frame_stack=8), seed=0)
    tree["settings"]["frame_stack"] = 8
    policy = canter.load(crafted(tree | {"spaces": codec.to_json(), "weights": learned_weights(agent)}))
    assert policy(pictures.sample()) in (0, 1)


def test_newer_and_foreign_files_are_refused(run, tree, crafted, tmp_path, monkeypatch):
    safetensors.numpy.save_file({"weight": np.zeros(3)}, tmp_path / "foreign")
    torch.save({"weight": torch.zeros(3)}, tmp_path / "pickled")
    with monkeypatch.context() as future:
        future.setattr(files, "FORMAT_VERSION", files.FORMAT_VERSION + 1)
        newer = crafted(tree)
    findings = {
        newer: "Upgrade Canter",
        tmp_path / "foreign": "not Canter's",
        tmp_path / "pickled": "not Canter's",
        next(run.path.glob("checkpoints/step-*")): "not a 'policy' file",
        tmp_path: "has no policy.safetensors",
        tmp_path / "absent": "There is no",
    }
    for path, finding in findings.items():
        with pytest.raises(canter.CanterError, match=finding):
            canter.load(path)


def test_a_file_with_more_layers_than_it_declares_is_refused(tree, crafted):
    tree["settings"]["hidden"] = [8]
    with pytest.raises(FormatError, match="no place for"):
        canter.load(crafted(tree))


def test_random_damage_is_refused_or_harmless(run, tmp_path):
    whole, expected = (run.path / "policy.safetensors").read_bytes(), behaviour(run.policy)
    generator, path = np.random.default_rng(0), tmp_path / "damaged"
    for _ in range(300):
        start, length = generator.integers(len(whole)), generator.integers(1, 40)
        flipped = bytes([whole[start] ^ 1 << generator.integers(8)])
        edits = [(flipped, 1), (b"", len(whole)), (b"", length), (generator.bytes(length), 0), (bytes(length), length)]
        inserted, removed = edits[generator.integers(len(edits))]
        path.write_bytes(whole[:start] + inserted + whole[start + removed :])
        try:
            policy = canter.load(path)
        except FormatError:
            continue
        assert behaviour(policy) == expected


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(child)


def test_nonsense_under_a_valid_checksum_is_refused_or_acts_validly(tree, crafted):
    nonsense = [None, -1, 0, 10**30, 0.5, np.nan, "", "x:y", [], [[]], {}, {"a": 1}, True, np.zeros(()), np.zeros(2)]
    generator, refused = np.random.default_rng(0), 0
    for node, key in list(places(tree)) * 2:
        original, node[key] = node[key], nonsense[generator.integers(len(nonsense))]
        try:
            assert isinstance(canter.load(crafted(tree))(OBS[0]), int)
        except canter.CanterError:
            refused += 1
        node[key] = original
    assert refused > 100
