"""Plays an episode alike for both sides, of which one has no Canter."""


def play(env, policy, seed):
    (obs, _), total, ended = env.reset(seed=seed), 0.0, False
    while not ended:
        obs, reward, terminated, truncated, _ = env.step(policy(obs))
        total, ended = total + reward, terminated or truncated
    return float(total)
