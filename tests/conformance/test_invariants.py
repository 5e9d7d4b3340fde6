"""Repeating, resuming and loading, with nested observations, masks and memory on. The tests share their runs."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from in_c import InC
from outcomes import StopAt, assert_same_run, differing, final_state, no_stray_warnings
from subjects import OFF_POLICY

import canter

pytestmark = [
    no_stray_warnings,
    pytest.mark.filterwarnings("ignore:All . episodes were identical"),  # Recall has few different ones.
    pytest.mark.xdist_group("invariants"),
]

HALFWAY = 88  # In the middle of an episode, of a rollout and of a row of metrics.

RESUME = """
import warnings
from subjects import Subject
import canter
warnings.simplefilter("error", canter.CanterWarning)
warnings.filterwarnings("ignore", "All . episodes were identical")
for subject, wishes in {subjects!r}:
    try:
        subject.train_with_everything(out=str(subject), **wishes)
    except Exception as error:
        print(subject, repr(error))
"""


def wishes_for(subject):
    """The off-policy actor-critics update once for each step of all environments, so twice as many halve the work."""
    return {"num_envs": 8, "rollout_steps": 4} if subject.name in OFF_POLICY else {}


def train(subject, **wishes):
    return subject.train_with_everything(**wishes_for(subject) | wishes)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return functools.cache(lambda subject: train(subject, out=folder / str(subject)))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    return functools.cache(lambda subject: train(subject, out=folder / str(subject), callbacks=[StopAt(HALFWAY)]))


@pytest.fixture(scope="module")
def resumed(selected, stopped, tmp_path_factory):
    """The folder in which one new process has continued everyone's stopped run, and what it said."""
    folder = tmp_path_factory.mktemp("resumed")
    for subject in selected:
        assert stopped(subject).steps == HALFWAY
        shutil.copytree(stopped(subject).path, folder / str(subject))
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "random"}
    command = [sys.executable, "-c", RESUME.format(subjects=[(each, wishes_for(each)) for each in selected])]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)
    return folder, done.stdout + done.stderr


def test_same_seed_gives_same_bits(subject, unbroken):
    """The test of resuming shows this of every algorithm, since its two runs share only their settings."""
    assert_same_run(train(subject).path, unbroken(subject).path)


def test_another_seed_gives_other_bits(subject, stopped):
    other = train(subject, seed=1, eval_every_steps=0, callbacks=[StopAt(HALFWAY)])
    assert other.steps == stopped(subject).steps
    assert differing(final_state(other.path), final_state(stopped(subject).path))
    assert not other.episodes.equals(stopped(subject).episodes)


@pytest.mark.long
def test_the_diagnostics_are_logged(anyone, unbroken):
    expected = [*["mean_value"] * (anyone.name != "bc"), *["dead_units", "grad_norm"] * (not anyone.tabular)]
    expected += ["explained_variance"] * (anyone.name != "bc" and not unbroken(anyone).agent.settings.risk_aversion)
    assert unbroken(anyone).metrics[expected].notna().any().all()


def test_a_run_resumed_in_a_new_process_equals_the_unbroken_one(anyone, unbroken, resumed):
    folder, output = resumed
    print(output)
    assert unbroken(anyone).metrics["updates"].max() > 1
    assert_same_run(folder / str(anyone), unbroken(anyone).path)


def test_options_resume_to_the_bit(variant):
    assert variant.train_with_everything(out="resumed", callbacks=[StopAt(HALFWAY)]).steps == HALFWAY
    assert_same_run(variant.train_with_everything(out="resumed").path, variant.train_with_everything().path)


def play(subject, policy, episodes=6):
    """What the policy met and did in each episode. Random legal actions move the environment, whatever it does."""
    env, played = subject.recall()(), []
    for seed in range(episodes):
        (obs, info), ended = env.reset(seed=seed), False
        env.action_space.seed(seed)
        policy.reset()
        played.append([])
        while not ended:
            mask = info.get("action_mask")
            played[-1].append((obs, mask, policy.inspect(obs, mask), policy(obs, mask)))
            obs, _, ended, _, info = env.step(env.action_space.sample(mask))
    return played


@pytest.mark.parametrize("sample", [False, True], ids=["greedy", "sampling"])
def test_a_loaded_policy_acts_like_the_live_agent(anyone, unbroken, sample):
    run = unbroken(anyone)
    live = canter.Policy(run.agent, run.policy.codec, sample=sample)
    np.testing.assert_equal(play(anyone, canter.load(run.path, sample=sample)), play(anyone, live))


def test_actions_are_legal(anyone, unbroken):
    """Recall raises on any other, so the run itself has shown this of warm-up, exploration and evaluation."""
    run, env = unbroken(anyone), anyone.recall()()
    assert run.metrics["eval_return"].count() == 3
    assert run.policy.masked == env.unwrapped.masked
    for episode in play(anyone, canter.load(run.path, sample=True)):
        for _, mask, _, action in episode:
            assert env.action_space.contains(action)
            assert mask is None or mask[action]
    if env.unwrapped.masked:
        with pytest.raises(canter.CanterError, match="trained with action masks"):
            run.policy(env.reset(seed=0)[0])


class Filmed(gymnasium.Wrapper):
    render_mode = "rgb_array"

    def render(self):
        return np.full((8, 8, 3), self.unwrapped.time, np.uint8)


def test_an_episode_can_be_recorded(anyone, unbroken):
    filmed = canter.record(unbroken(anyone).policy, Filmed(anyone.recall()()), "frames")
    assert len(list(Path("frames").glob("*.png"))) == filmed.lengths.sum() + 1 == 4


def exported_as_c(subject, run):
    """With steps of the live agent, and its actions."""
    live = canter.Policy(run.agent, run.policy.codec)
    steps = [(not time, *step) for episode in play(subject, live) for time, step in enumerate(episode)]
    given = [(is_first, live.codec.encode(obs), mask) for is_first, obs, mask, *_ in steps]
    return InC(canter.export(run.path, "policy.c")), given, [step[-1] for step in steps]


def test_exported_c_acts_like_the_live_agent(subject, unbroken):
    in_c, *episodes = exported_as_c(subject, unbroken(subject))
    in_c.assert_acts(*episodes)


@pytest.mark.long
def test_exported_c_is_strict_clean_and_fit_for_a_microcontroller(subject, unbroken):
    in_c, *episodes = exported_as_c(subject, unbroken(subject))
    in_c.assert_portable(*episodes)


@pytest.mark.long
def test_exported_onnx_acts_like_the_live_agent(subject, unbroken):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = unbroken(subject)
    canter.export(run.path, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    ports = json.loads(session.get_modelmeta().custom_metadata_map["canter"])["inputs"]
    live = canter.Policy(run.agent, run.policy.codec)

    for episode in play(subject, live):
        feed = {name: np.zeros((1, *port["shape"]), port["dtype"]) for name, port in ports.items()}
        for obs, mask, _, action in episode:
            leaves = live.codec.encode(obs) | {"mask": mask}
            for name, port in ports.items():
                if port["role"] != "memory":
                    feed[name][0] = leaves[port["key"]]
            found, *memory = session.run(None, feed)
            np.testing.assert_allclose(found[0], action, atol=2e-5)
            names = [output.name.removeprefix("next_") for output in session.get_outputs()[1:]]
            feed |= dict(zip(names, memory, strict=True))
