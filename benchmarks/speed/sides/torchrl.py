"""TorchRL's PPO and SAC, with `torch.compile` around the policy and the whole update, as in its own examples."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
import torch._inductor.config
from stopwatch import Counts, Stopwatch
from tensordict import TensorDict
from tensordict.nn import AddStateIndependentNormalScale, InteractionType, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import EnvBase, GymWrapper
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, SACLoss, SoftUpdate
from torchrl.objectives.value import GAE
from workloads import Workload

Rounds = Iterator[tuple[int, torch.optim.Optimizer]]  # After each round: the steps so far, and the optimiser.


def train(workload: Workload, steps: int, stopwatch: Stopwatch | None) -> Counts:
    def counts() -> Counts:
        states = optimizer.state
        return [(min(int(state["step"]) for state in states.values()), sum(weight.numel() for weight in states))]

    torch.manual_seed(0)
    torch._inductor.config.compile_threads = 1  # The other thread count is compiling beside this one.
    torch.distributions.Distribution.set_default_validate_args(False)  # Its checks would break the graphs.
    for step, optimizer in {"ppo": ppo, "sac": sac}[workload.algorithm](make_env(workload), workload):  # noqa: B007
        if step >= workload.first_step:
            torch.compiler.set_stance("fail_on_recompile")  # No lap may include compilation.
        if stopwatch:
            stopwatch.tick(step, counts)
        if step >= steps:
            break
    return counts()


def make_env(workload: Workload) -> EnvBase:
    """Gymnasium's vector environment and its wrapper cost less than TorchRL's `SerialEnv` and `DoubleToFloat`."""

    def one() -> gymnasium.Env:
        env = gymnasium.make(workload.env)
        is_float32 = env.observation_space.dtype == np.float32
        return env if is_float32 else gymnasium.wrappers.DtypeObservation(env, np.float32)

    count, same_step = workload.settings["num_envs"], gymnasium.vector.AutoresetMode.SAME_STEP
    stepped = gymnasium.vector.SyncVectorEnv([one] * count, autoreset_mode=same_step) if count > 1 else one()
    env = GymWrapper(stepped, categorical_action_encoding=True)
    env.set_seed(0)
    return env


def make_actor(network: nn.Module, outputs: list[str], distribution: type, **options: Any) -> ProbabilisticActor:
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], outputs),
        outputs,
        distribution_class=distribution,
        default_interaction_type=InteractionType.RANDOM,
        **options,
    )


def ppo(env: EnvBase, workload: Workload) -> Rounds:
    settings, inputs = workload.settings, env.observation_spec["observation"].shape[-1]

    def mlp(outputs: int) -> MLP:
        return MLP(inputs, outputs, num_cells=settings["hidden"], activation_class=nn.Tanh)

    if env.action_spec.dtype.is_floating_point:
        actions = env.action_spec.shape[-1]
        network = nn.Sequential(mlp(actions), AddStateIndependentNormalScale(actions))
        actor = make_actor(network, ["loc", "scale"], IndependentNormal, return_log_prob=True)
    else:
        network = mlp(env.action_spec_unbatched.n)
        actor = make_actor(network, ["logits"], torch.distributions.Categorical, return_log_prob=True)
    critic = ValueOperator(mlp(1))
    estimate = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    losses = ClipPPOLoss(actor, critic, loss_critic_type="l2", normalize_advantage=True, log_explained_variance=False)
    weights = list(losses.parameters())
    optimizer = torch.optim.Adam(weights, settings["lr"], eps=1e-5)

    @torch.compile
    def update(batch: TensorDict) -> TensorDict:
        optimizer.zero_grad()
        loss = losses(batch)
        (loss["loss_objective"] + loss["loss_entropy"] + loss["loss_critic"]).backward()
        nn.utils.clip_grad_norm_(weights, 0.5)
        optimizer.step()
        return loss.detach()

    policy, now, step = compiled_policy(actor), env.reset(), 0
    used = ("observation", "action", "action_log_prob", "advantage", "value_target")
    while True:
        with torch.no_grad():
            steps = []
            for _ in range(settings["rollout_steps"]):
                transition, now = env.step_and_maybe_reset(policy(now))
                steps.append(transition)
            rollout = estimate(torch.stack(steps, -1)).select(*used).reshape(-1)
        for _ in range(settings["epochs"]):
            for rows in torch.randperm(len(rollout)).split(settings["batch_size"]):
                update(rollout[rows])
        step += len(rollout)
        yield step, optimizer


def sac(env: EnvBase, workload: Workload) -> Rounds:
    settings, inputs, actions = (
        workload.settings,
        env.observation_spec["observation"].shape[-1],
        env.action_spec.shape[-1],
    )

    def mlp(inputs: int, outputs: int) -> MLP:
        return MLP(inputs, outputs, num_cells=settings["hidden"], activation_class=nn.ReLU)

    network = nn.Sequential(mlp(inputs, 2 * actions), NormalParamExtractor())
    actor = make_actor(network, ["loc", "scale"], TanhNormal, spec=env.action_spec)
    critic = ValueOperator(mlp(inputs + actions, 1), in_keys=["observation", "action"])
    losses = SACLoss(actor, critic, loss_function="l2", target_entropy=-actions)
    losses.make_value_estimator(gamma=0.99)
    targets = SoftUpdate(losses, tau=0.005)
    optimizer = torch.optim.Adam([weight for weight in losses.parameters() if weight.requires_grad], settings["lr"])
    replay = ReplayBuffer(storage=LazyTensorStorage(settings["replay_capacity"]), batch_size=settings["batch_size"])

    @torch.compile
    def update(batch: TensorDict) -> TensorDict:
        optimizer.zero_grad()
        loss = losses(batch)
        (loss["loss_actor"] + loss["loss_qvalue"] + loss["loss_alpha"]).backward()
        optimizer.step()
        targets.step()
        return loss.detach()

    policy, now, step = compiled_policy(actor), env.reset(), 0
    while True:
        with torch.no_grad():
            transition, now = env.step_and_maybe_reset(policy(now))
        replay.add(transition.select("observation", "action", "next"))
        step += 1
        if step > settings["warmup_steps"]:
            update(replay.sample())
            yield step, optimizer


def compiled_policy(actor: ProbabilisticActor) -> Any:
    """A first observation comes with other keys than the rest, which must not cost a compilation of its own."""
    compiled = torch.compile(actor)
    return lambda now: now.update(compiled(now.select("observation")))
