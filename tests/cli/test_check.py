import json

import pytest


def test_a_sound_environment(canter):
    done = canter("check CartPole-v1 --seconds 0.2")
    assert done.status == 0
    assert done.out.startswith("CartPole-v1: no faults")
    assert "4 numbers" in done.out
    assert "1 choice of 2" in done.out


def test_json_names_the_algorithms_that_fit(canter):
    found = json.loads(canter("check Pendulum-v1 --json --seconds 0.1").out, parse_constant=pytest.fail)
    assert {"ppo", "sac"} <= set(found["algorithms"])
    assert "dqn" not in found["algorithms"]
    assert found["faults"] == []


def test_a_fault_fails_the_command(canter, own_code):
    done = canter("check mine.py:Paid --env-kwargs pay=nan")
    assert done.status == 1
    assert "reward" in done.out.partition("FAULT")[2]


def test_a_setting_of_training_alone_is_refused(canter):
    assert "check has no setting 'steps'" in canter("check CartPole-v1 --steps 5").err
