"""The examples of published ideas compile wholly, match eager, resume to the bit and export."""

import functools
from pathlib import Path

import numpy as np
import pytest
from outcomes import StopAt, assert_same_run, final_state
from subjects import WhollyCompiled, without_curve

import canter

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = {"steps": 64, "hidden": (8, 8), "batch_size": 16, "eval_every_steps": 0, "progress": False, "threads": 1}
REPLAY = {"warmup_steps": 32, "replay_capacity": 100, "update_every_steps": 4}
IDEAS = {
    "redq.py:REDQ": ("Pendulum-v1", REPLAY | {"updates_per_round": 3}),
    "beta_policy.py:BetaPPO": ("Pendulum-v1", {"num_envs": 2, "rollout_steps": 8, "epochs": 2}),
    "resets.py:ResetRainbow": ("CartPole-v1", REPLAY | {"reset_every_steps": 20, "reset_layers": 2}),
    "resets.py:ResetSAC": ("Pendulum-v1", REPLAY | {"reset_every_steps": 20}),
}


def train(idea, **more):
    env, settings = IDEAS[idea]
    with without_curve():
        return canter.train(str(EXAMPLES / idea), env, **TINY | settings | {"compile": "off"} | more)


@pytest.mark.parametrize("idea", IDEAS)
def test_it_resumes_to_the_bit(idea):
    run = functools.partial(train, idea)
    assert not run(out="resumed", callbacks=[StopAt(50)]).finished
    assert_same_run(run(out="resumed").path, run().path)


@pytest.mark.long
@pytest.mark.parametrize("idea", IDEAS)
def test_it_compiles_matches_eager_and_exports(idea):
    eager, compiled = train(idea), train(idea, compile="on", callbacks=[WhollyCompiled()])
    assert eager.compilation == ""
    assert "update" in compiled.compilation
    for name, found in final_state(compiled.path).items():
        np.testing.assert_allclose(found, final_state(eager.path)[name], rtol=1e-3, atol=2e-4, err_msg=name)
    for file in ("policy.c", "policy.onnx"):
        assert canter.export(compiled.policy, file).checked
