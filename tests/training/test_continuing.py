"""The same call again: when it is exact, when it is refused, and what extending and restarting do."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from outcomes import StopAt, assert_same_run, differing, final_state, no_stray_warnings, snapshot, stored_policy
from quick import train
from torch import nn

import canter

pytestmark = no_stray_warnings


def assert_resumes_exactly(make_callbacks=list, **settings):
    assert train(callbacks=[*make_callbacks(), StopAt(110)], **settings).steps == 110
    resumed, unbroken = (train(out, callbacks=make_callbacks(), **settings) for out in ("run", "unbroken"))
    assert_same_run(resumed.path, unbroken.path)
    return resumed


def assert_refused(difference, **settings):
    before = snapshot("run")
    with pytest.raises(canter.CanterError, match=rf"(?s)holds a different run.*{difference}.*restart=True"):
        train(**settings)
    assert snapshot("run") == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Box2D's, as it is imported.
@pytest.mark.parametrize(("env", "package"), [("Hopper-v5", "mujoco"), ("LunarLander-v3", "Box2D")])
def test_simulators_resume_exactly(env, package):
    pytest.importorskip(package)
    assert_resumes_exactly(env=env)


def test_workers_resume_exactly():
    train(callbacks=[StopAt(110)])
    assert_same_run(train(env_workers=2).path, train("unbroken").path)


def test_an_encoder_with_dropout_resumes_exactly():
    def encoder(shapes):
        class Net(nn.Sequential):
            def forward(self, leaves):
                return super().forward(leaves["obs"])

        return Net(nn.Linear(*shapes["obs"], 8), nn.Dropout(0.5))

    assert_resumes_exactly(encoder=encoder)


def test_a_callback_that_has_state_and_changes_the_environments_resumes_exactly():
    class Adjustable(CartPoleEnv):
        def set_gravity(self, gravity):
            self.gravity = gravity

    class Curriculum(canter.Callback):
        def on_episode(self, training, episode):
            self.state["level"] = level = self.state.get("level", 0) + 1
            training.call_envs("set_gravity", 10.0 * level)
            training.log("level", level)

    run = assert_resumes_exactly(lambda: [Curriculum()], env=Adjustable)
    assert run.metrics["level"].max() > 5
    assert not run.episodes.equals(train("plain", env=Adjustable).episodes)


def test_an_instance_resumes_inexactly_and_says_so_once():
    stopped = train(env=CartPoleEnv(), num_envs=1, callbacks=[StopAt(110)])
    with pytest.warns(canter.CanterWarning, match="not exact.*instance") as caught:
        run = train(env=CartPoleEnv(), num_envs=1)
    assert (len(caught), run.steps) == (1, 240)
    assert run.episodes.head(len(stopped.episodes)).equals(stopped.episodes)


def test_when_checkpoints_and_evaluations_happen_never_changes_the_result():
    train("rare", checkpoint_every_steps=0, checkpoint_every_seconds=None)
    train("often", checkpoint_every_steps=26, checkpoint_every_seconds=1e-6, eval_every_steps=60, eval_episodes=3)
    assert_same_run("rare", "often", logs=["episodes.csv"])


def test_an_extended_run_with_constant_settings_equals_a_longer_one():
    constant = {"lr": 1e-3, "entropy_weight": 0.01}
    train(steps=110, **constant)
    assert_same_run(train(**constant).path, train("long", **constant).path, logs=["episodes.csv"])


def test_extending_says_what_happens_to_schedules():
    train(steps=120, lr="1e-3:0")
    with pytest.warns(canter.CanterWarning, match=r"from 120 to 240 steps.* at step 120 lr goes from 0 to 0\.0005"):
        assert train(lr="1e-3:0").steps == 240


def test_a_finished_run_says_so_and_changes_nothing(capsys):
    first = train()
    before = snapshot("run")
    again = train()
    assert "already finished" in capsys.readouterr().err
    assert snapshot("run") == before
    assert again.episodes.equals(first.episodes)
    assert differing(again.agent.state_dict(), first.agent.state_dict()) == []


def test_restart_moves_the_old_run_aside_unless_the_new_one_cannot_start():
    train()
    before = snapshot("run")
    with pytest.raises(canter.CanterError, match="takes only continuous"):
        canter.train("td3", "CartPole-v1", out="run", restart=True)
    assert snapshot("run") == before
    train(seed=1, restart=True)
    assert snapshot("run.old-1") == before
    assert differing(final_state("run"), final_state("run.old-1"))


def test_other_settings_algorithms_and_environments_are_refused():
    class Variant(canter.agents.PPO):
        pass

    train(callbacks=[StopAt(100)])
    assert_refused(r"seed was 0, and is now 1.*gamma was 0\.99, and is now 0\.5", seed=1, gamma=0.5)
    assert_refused("algorithm was ppo, and is now .*Variant", algorithm=Variant)
    assert_refused("environment was CartPole-v1, and is now Acrobot-v1", env="Acrobot-v1")


def test_code_edited_in_a_notebook_cell_is_refused_unless_allowed():
    def cell(weight, comment=""):
        names = {"__name__": "__main__", "canter": canter}
        source = f"""
class Mine(canter.agents.PPO):
    def critic_loss(self, *arguments):{comment}
        return {weight} * super().critic_loss(*arguments)
"""
        exec(source, names)
        return names["Mine"]

    train(algorithm=cell(2), callbacks=[StopAt(50)])
    assert train(algorithm=cell(2, "  # Doubled."), callbacks=[StopAt(100)]).steps == 100
    assert_refused(r"Mine\.critic_loss changed.*allow_code_change", algorithm=cell(3))
    assert train(algorithm=cell(3), allow_code_change=True).steps == 240


@pytest.mark.parametrize("stop", [100, 240], ids=["stopped", "finished"])
def test_other_data_or_spaces_behind_the_environment_are_refused(stop):
    def make():
        offsets = np.loadtxt("offsets.txt", np.float32)
        space = gymnasium.spaces.Box(-np.inf, np.inf, offsets.shape)
        return gymnasium.wrappers.TransformObservation(CartPoleEnv(), lambda obs: obs[: len(offsets)] + offsets, space)

    Path("offsets.txt").write_text("1 2 3")
    train(env=make, callbacks=[StopAt(stop)])
    Path("offsets.txt").write_text("1 2 4")
    assert_refused("the data behind it has changed", env=make)
    Path("offsets.txt").write_text("1 2")
    assert_refused("the spaces were.*they are now", env=make)


def test_init_from_starts_with_the_weights_of_another_run():
    train("first")
    train(init_from="first", seed=1, callbacks=[StopAt(2)])
    changed = differing(stored_policy("run").weights, stored_policy("first").weights)
    assert {"scheduled.lr_now", "scheduled.gae_lambda.now"} <= set(changed)
    assert all(name.startswith("scheduled.") for name in changed)
