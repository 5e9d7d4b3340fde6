"""Rejax's PPO. It compiles gymnax's JAX version of the environment too, so it is a peer only of the rows in tensors."""

import jax
import rejax
from stopwatch import Counts, Stopwatch
from workloads import Workload

ROUNDS_A_CALL = 8  # Enough to hide the cost of a call.


def train(workload: Workload, steps: int, stopwatch: Stopwatch | None) -> Counts:
    """Steps and updates are summed over the seeds, which are one `vmap`."""
    settings, seeds = workload.settings, workload.seeds
    ppo = rejax.PPO.create(
        env=workload.env,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": settings["hidden"]},
        num_envs=settings["num_envs"],
        num_steps=settings["rollout_steps"],
        num_epochs=settings["epochs"],
        num_minibatches=workload.round_steps // settings["batch_size"],
        learning_rate=settings["lr"],
        max_grad_norm=0.5,
    )
    rounds, for_each_seed = max(1, ROUNDS_A_CALL // seeds), jax.vmap if seeds > 1 else lambda function: function

    def advance(state):
        return jax.lax.fori_loop(0, rounds, lambda _, state: ppo.train_iteration(state), state)

    def counts() -> Counts:
        return [
            (int(each.step.sum()), sum(weight.size for weight in jax.tree.leaves(each.params)) // seeds)
            for each in (state.actor_ts, state.critic_ts)
        ]

    key = jax.random.PRNGKey(0)
    state = jax.jit(for_each_seed(ppo.init_state))(jax.random.split(key, seeds) if seeds > 1 else key)
    state = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), state)  # A weak type would have it compile twice.
    compiled = jax.jit(for_each_seed(advance)).lower(state).compile()
    call_steps = rounds * seeds * workload.round_steps
    for step in range(call_steps, steps + 1, call_steps):
        state = jax.block_until_ready(compiled(state))
        if stopwatch:
            stopwatch.tick(step, counts)
    return counts()
