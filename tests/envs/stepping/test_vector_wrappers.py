"""Gymnasium's own wrappers around a vector environment that the user built."""

import gymnasium
import pytest
import quick


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_record_episode_statistics_sees_the_episodes_that_the_run_logs(mode):
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(gymnasium.make_vec("CartPole-v1", 2, mode))
    run = quick.train(env=envs)
    envs.close()
    assert list(envs.length_queue) == run.episodes["length"].tolist()
    assert len(run.episodes) > 5
