"""These need the `flatland` extra, which has an environment of its own: make test-flatland."""

import pytest
from outcomes import StopAt, assert_same_run, no_stray_warnings

import canter

pytest.importorskip("flatland")

pytestmark = no_stray_warnings

BRIEF = {
    "steps": 160,
    "num_envs": 2,
    "rollout_steps": 4,
    "epochs": 1,
    "hidden": (8,),
    "compile": "off",
    "progress": False,
}
BRIEF |= {"eval_every_steps": 160, "eval_episodes": 2, "log_info": ("deadlocked",)}


def test_the_id_brings_its_preset_reports_arrivals_and_resumes_to_the_bit():
    run = canter.train("ppo", "Flatland-v0", **BRIEF)
    assert 'preset = "flatland"' in (run.path / "config.toml").read_text()
    for column in ("success_rate", "eval_success_rate", "info/deadlocked"):
        assert run.metrics[column].dropna().between(0, 1).sum() > 0
    assert 0 < run.metrics["decisions"].max() < 5 * 160

    canter.train("ppo", "Flatland-v0", out="resumed", callbacks=[StopAt(90)], **BRIEF)
    assert_same_run(canter.train("ppo", "Flatland-v0", out="resumed", **BRIEF).path, run.path)

    more = canter.evaluate(canter.load(run.path), "Flatland-v0", env_kwargs={"trains": 7}, episodes=2)
    assert len(more.agent_returns) == 7
