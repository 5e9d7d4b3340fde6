import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from torch import nn

import canter
from canter.agents import DQN
from canter.core.seeds import derive_generator
from canter.policies.exporting.graph import PolicyGraph, check_agreement, example_feed

pytestmark = pytest.mark.xdist_group("onnx")

EXAMPLE = Path(__file__).parents[2] / "examples" / "serve_onnx.py"
NESTED = spaces.Dict(
    {
        "camera": spaces.Box(0, 255, (8, 8, 3), np.uint8),
        "pair": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 4])]),
        "lamps": spaces.MultiBinary(2),
        "speed": spaces.Box(-9, 9, ()),
        "state": spaces.Box(-1, 1, (2,)),
    }
)
MIXED = spaces.Dict(
    {
        "gears": spaces.MultiDiscrete([2, 3], start=[1, -1]),
        "order": spaces.Box(0, 1000, (2,), np.int32),
        "push": spaces.Box(-3, 7, (2, 1)),
    }
)
CASES = {
    "ppo": (NESTED, MIXED, 5, {"memory": "lstm", "frame_stack": 2, "critic_only": ("state",)}),
    "dqn": (spaces.Tuple([spaces.Discrete(5), NESTED["state"]]), MIXED["gears"], 5, {"memory": "gru"}),
    "sac": (NESTED["state"], spaces.Box(-2, 4, (2,)), 0, {"activation": "gelu"}),
}


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    spec = importlib.util.spec_from_file_location("serve_onnx", EXAMPLE)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    return example.ServedPolicy


@pytest.fixture(scope="module")
def runs(train_briefly):
    return {name: train_briefly(name, *case[:3], **case[3]) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def exported(runs, tmp_path_factory):
    """An export takes seconds, so tests share them."""
    folder = tmp_path_factory.mktemp("exports")
    return functools.cache(
        lambda name, sample: canter.export(runs[name].path, folder / f"{name}{sample}.onnx", sample=sample)
    )


@pytest.mark.parametrize("sample", [pytest.param(False, marks=pytest.mark.long), True])
@pytest.mark.parametrize("name", CASES)
def test_the_served_file_acts_as_the_policy_on_new_observations(runs, exported, serve, name, sample):
    obs_space, action_space, flags, _ = CASES[name]
    policy, memory = canter.load(runs[name].path, sample=sample, seed=5), None
    served = serve(exported(name, sample).path)

    class SameNoise:
        random = derive_generator(5, "policy", "uniform").random
        standard_normal = derive_generator(5, "policy", "normal").standard_normal

    served.generator = SameNoise
    obs_space.seed(0)
    for step in range(12):
        obs, mask = obs_space.sample(), np.roll([1, 1, 1, 1, 0], step) if flags else None
        action, memory = served.act(obs, mask, memory)
        assert action in action_space
        assert data_equivalence(action, policy(obs, mask))
    assert {path.suffix for path in exported(name, sample).path.parent.iterdir()} == {".onnx"}


@pytest.mark.long
def test_the_served_file_takes_a_mask_that_is_nested_like_the_action(runs, serve, tmp_path):
    served = serve(canter.export(runs["dqn"].path, tmp_path / "p.onnx").path)
    action, _ = served.act(CASES["dqn"][0].sample(), (np.int8([0, 1]), np.int8([1, 0, 0])))
    assert action.tolist() == [2, -1]


def test_no_mask_is_passed_over_or_taken_to_allow_everything(runs, exported, train_briefly, serve, tmp_path):
    masked, obs = runs["ppo"].policy, NESTED.sample()
    for call in (masked, masked.inspect, lambda obs, mask: masked.batch([obs, obs], [[1] * 5, mask])):
        for absent in (None, {}):
            with pytest.raises(canter.CanterError, match="trained with action masks"):
                call(obs, absent)
    served = serve(exported("ppo", True).path)
    for arguments, finding in [
        ((obs,), "needs a mask"),
        ((obs, [1, 1, 0, 0, 0]), "a legal value"),
        ((obs | {"speed": np.nan}, [1] * 5), "finite"),
    ]:
        with pytest.raises(ValueError, match=finding):
            served.act(*arguments)
    with pytest.raises(ValueError, match="cannot obey"):
        serve(canter.export(train_briefly("dqn").policy, tmp_path / "p.onnx").path).act([0, 0, 0], [1, 0, 0, 0])


def test_names_shapes_and_dtypes(runs, exported, serve):
    import onnx

    result = exported("ppo", True)
    leaves = {"camera": (8, 8, 3), "lamps": (2,), "pair.0": (), "pair.1": (2,), "speed": ()}
    memory = {"state0": (128,), "started": ()} | {f"frames.{name}": (1, *shape) for name, shape in leaves.items()}
    inputs = leaves | {f"memory.{name}": shape for name, shape in memory.items()}
    inputs |= {"mask": (5,), "noise.normal": (4,), "noise.uniform": (6,)}
    outputs = {"gears": (2,), "order": (2,), "push": (2, 1)} | {f"next_memory.{k}": v for k, v in memory.items()}
    assert result.inputs == {name: ("batch", *shape) for name, shape in inputs.items()}
    assert result.outputs == {name: ("batch", *shape) for name, shape in outputs.items()}
    assert result.checked == len(runs["ppo"].policy.recorded["mask"]) > 30

    onnx.checker.check_model(result.path, full_check=True)
    session = serve(result.path).session
    types = {port.name: port.type for port in (*session.get_inputs(), *session.get_outputs())}
    expected = {"camera": "uint8", "pair.0": "int64", "mask": "bool", "order": "int64", "push": "float"}
    assert {name: types[name] for name in expected} == {name: f"tensor({kind})" for name, kind in expected.items()}


@pytest.mark.parametrize("opset", [15, *(pytest.param(each, marks=pytest.mark.long) for each in range(16, 23))])
def test_the_opset_can_be_chosen(train_briefly, opset):
    import onnx

    obs = spaces.Sequence(spaces.Box(-1, 1, (2,)), stack=True)
    policy = train_briefly("ppo", obs, spaces.Box(-1, 1), capacity=99, memory="lstm", layer_norm=True).policy
    model = onnx.load(canter.export(policy, "p.onnx", opset=opset).path)
    onnx.checker.check_model(model, full_check=True)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", opset)]
    assert model.ir_version == 8 or opset > 18


@pytest.mark.parametrize(("path", "opset"), [("p.onnx", 14), ("p.onnx", 99), ("p.onnx", 20.0), ("p.c", 20)])
def test_an_opset_that_cannot_be_had_is_refused(runs, path, opset):
    with pytest.raises(canter.CanterError, match=f"opset={opset!r} is"):
        canter.export(runs["sac"].policy, path, opset=opset)
    assert not list(Path().iterdir())


@pytest.mark.long
def test_an_export_names_none_of_the_users_files(train_briefly):
    data = canter.export(train_briefly(Wanderer).policy, "p.onnx").path.read_bytes()
    assert not [word for word in (b".py", b"test_export", b"Wanderer") if word in data]


def test_clashing_names_are_prefixed(train_briefly, serve, tmp_path):
    obs = spaces.Dict({key: spaces.Box(0, 1, (1,)) for key in ("arm", "mask", "obs.mask", "port_0")})
    policy = train_briefly("ppo", obs, spaces.Dict({"arm": spaces.Discrete(4)}), flags=4).policy
    result = canter.export(policy, tmp_path / "p.onnx")
    assert list(result.inputs) == ["arm", "obs.obs.mask", "obs.mask", "port_0", "mask"]
    assert list(result.outputs) == ["action.arm"]
    assert serve(result.path).act(obs.sample(), [0, 0, 1, 0])[0] == {"arm": 2}


class Wanderer(DQN):
    """Has a carry, noise with the batch on its second axis, and noise that all rows share."""

    def carry_shapes(self):
        return {"drift": (4,)}

    def act(self, obs, random, greedy):
        drift = obs.carry["drift"] + random.normal((2, *obs.carry["drift"].shape)).sum(0) + random.normal((4,))
        return canter.Decision(drift.argmax(-1), carry={"drift": drift})


def test_a_users_algorithm_with_its_own_noise_and_an_unused_input(train_briefly, serve, tmp_path):
    result = canter.export(train_briefly(Wanderer).policy, tmp_path / "p.onnx")
    assert result.inputs == {"obs": ("batch", 3), "memory.drift": ("batch", 4), "noise.normal": ("batch", 12)}
    noise = np.arange(24, dtype=np.float32).reshape(2, 12)
    feed = {"obs": np.zeros((2, 3), "f"), "memory.drift": np.ones((2, 4), "f"), "noise.normal": noise}
    action, drift = serve(result.path).session.run(["action", "next_memory.drift"], feed)
    assert drift.tolist() == [[13, 16, 19, 22], [37, 40, 43, 46]]  # 1 + its own 8 columns + the first row's last 4.
    assert action.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("forward", "finding"),
    [
        (lambda x: x * np.random.normal(), "does not act as the policy does"),
        (lambda x: x if x.sum() > 0 else -x, "branch on no value"),
        (lambda x: x.reshape(len(x), 3), "not len"),
        (lambda x: torch.special.i0e(x), "cannot be written as ONNX"),
    ],
)
def test_a_network_that_does_not_export_leaves_the_old_file(train_briefly, tmp_path, forward, finding):
    class Net(nn.Module):
        def __init__(self, shapes):
            super().__init__()

        def forward(self, leaves):
            return forward(leaves["obs"])

    policy = train_briefly("sac", action=spaces.Box(-1, 1), encoder=Net).policy
    (path := tmp_path / "p.onnx").write_text("old")
    with pytest.raises(canter.CanterError, match=finding):
        canter.export(policy, path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def replay_with(policy, change):
    graph = PolicyGraph(policy.agent, policy.codec, sample=False)

    def run_file(feed):
        action, *memory = (output.numpy() for output in graph(*map(torch.tensor, feed.values())))
        return [change(action), *memory]

    return check_agreement(graph, run_file, example_feed(graph, policy.recorded))


def test_continuous_actions_may_differ_by_a_hundred_thousandth_of_their_range(runs):
    assert replay_with(runs["sac"].policy, lambda action: action + 5e-5) > 16
    with pytest.raises(canter.CanterError, match="action is"):
        replay_with(runs["sac"].policy, lambda action: action + 7e-5)


@pytest.mark.parametrize(("gap", "passes"), [(1e-6, True), (1e-4, False)])
def test_choices_may_differ_only_at_near_ties(train_briefly, gap, passes):
    policy = train_briefly("dqn", action=spaces.Discrete(2)).policy
    policy.agent.q.head.load_state_dict({"weight": torch.zeros(2, 8), "bias": torch.tensor([1, 1 + gap])})
    if passes:
        assert replay_with(policy, lambda action: 1 - action) > 16
    else:
        with pytest.raises(canter.CanterError, match="action is 0 in the file, and 1 in the policy"):
            replay_with(policy, lambda action: 1 - action)


def test_a_policy_without_recorded_observations_is_checked_on_made_up_ones(runs, tmp_path):
    policy = canter.Policy(runs["ppo"].agent, runs["ppo"].policy.codec)
    assert canter.export(policy, tmp_path / "p.c").checked == 16


def test_bad_paths_are_refused_before_the_policy_is_read(tmp_path):
    for path, finding in [("no/p.onnx", "Cannot write"), (".", "a folder"), ("policy.safetensors", "a policy file")]:
        with pytest.raises(canter.CanterError, match=finding):
            canter.export("absent", tmp_path / path)
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named(runs, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(canter.CanterError, match=r"canter\[onnx\]"):
        canter.export(runs["sac"].policy, tmp_path / "p.onnx")
    assert not list(tmp_path.iterdir())


def python(script, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.long
def test_a_first_export_is_silent_and_leaves_all_state_as_it_was(runs, tmp_path):
    script = """
import logging, os, random, sys, warnings, numpy, torch, canter
policy = canter.load(sys.argv[1], sample=True)
policy((1, [0, 0]), [1] * 5)
def state():
    logs = logging.root.level, logging.root.handlers, logging.root.manager.disable, logging.getLoggerClass()
    generators = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    own = policy.memory, policy._random.state_dict()
    return repr((dict(os.environ), warnings.filters, torch.get_num_threads(), logs, generators, own))
before = state()
canter.export(policy, sys.argv[2])
assert state() == before
"""
    assert python(script, runs["dqn"].path, tmp_path / "p.onnx") == ""


@pytest.mark.long
def test_the_example_plays_without_pytorch(train_briefly, tmp_path):
    policy = train_briefly("ppo", env="CartPole-v1", memory="gru").policy
    path = canter.export(policy, tmp_path / "p.onnx").path
    script = """
import runpy, sys
runpy.run_path(sys.argv.pop(1), run_name="__main__")
assert not {"torch", "canter"} & sys.modules.keys()
"""
    env, steps, ended = gymnasium.make("CartPole-v1"), 0, False
    obs, _ = env.reset(seed=0)
    while not ended:
        obs, _, terminated, truncated, _ = env.step(policy(obs))
        steps, ended = steps + 1, terminated or truncated
    assert python(script, EXAMPLE, path, "CartPole-v1", "--episodes", "1") == f"episode 0: return {steps}\n"
