"""For editors alone. `make docs` writes it from the settings dataclasses, so edit those."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias, final, overload

from gymnasium import Space

from canter.agents.agent import Agent
from canter.core.schedule import Schedule
from canter.studies.reporting.study import Study
from canter.training import learner
from canter.training.callbacks import Callback
from canter.training.wrap_up import Run

@final
class NoSuchSetting:
    """Nothing is of this type, so a checker points at a keyword that no built-in algorithm has."""

_Own: TypeAlias = type[Agent] | Callable[..., Any] | Literal["random"]

@overload
def train(
    algorithm: Literal['auto', 'q-learning', 'naive-q', 'dqn', 'c51', 'qr-dqn', 'iqn', 'rainbow', 'nstep-dqn', 'pqn', 'quota', 'a2c', 'ppo', 'trpo', 'option-critic', 'dac', 'ddpg', 'td3', 'sac', 'tqc', 'crossq', 'droq', 'flash-sac', 'sunrise', 'quota-continuous', 'ace', 'bi-res-ddpg', 'mvpi', 'mrq', 'off-pac', 'emphatic-ac', 'geoff-pac', 'cof-pac', 'ppo-td', 'ppo-fhtd', 'dis-ppo', 'aux-ppo', 'bc', 'iql', 'td3-bc', 'cql'] | str,
    env: Any = None,
    *,
    steps: int | float | str = ...,
    stop_at_return: float | None = ...,
    stop_after_seconds: float | None = ...,
    seed: int = ...,
    out: str | PathLike[str] | None = ...,
    preset: str | None = ...,
    init_from: str | PathLike[str] | None = ...,
    changed_sensors: Iterable[str | int] | str | int = ...,
    restart: bool = ...,
    allow_code_change: bool = ...,
    env_kwargs: Mapping[str, Any] = ...,
    wrappers: Iterable[Callable[..., Any] | str] | Callable[..., Any] | str = ...,
    eval_env: Any = ...,
    eval_env_kwargs: Mapping[str, Any] = ...,
    env_workers: Literal['auto'] | int = ...,
    masks: bool | str = ...,
    critic_only: Iterable[str] | str = ...,
    drop_keys: Iterable[str] | str = ...,
    layouts: Mapping[str, str] = ...,
    capacity: int | float | str | Mapping[str, int | float | str] | None = ...,
    points_to: str | None = ...,
    mission: bool = ...,
    info_keys: Iterable[str] | str = ...,
    log_info: Iterable[str] | str = ...,
    seed_globals: bool = ...,
    allow_normalizing_wrappers: bool = ...,
    data: Any = ...,
    columns: Mapping[str, Any] = ...,
    updates: int | float | str | None = ...,
    data_share: float = ...,
    teacher: Any = ...,
    teacher_share: float | str | Schedule = ...,
    cloning_updates: int | float | str | None = ...,
    critic_warmup_share: float = ...,
    imitation_weight: float | str | Schedule = ...,
    imitation_noise: float = ...,
    groups: Mapping[str, Any] = ...,
    share_policy: bool = ...,
    identity: bool = ...,
    team_reward: bool = ...,
    discount_per: Literal['step', 'decision'] = ...,
    cost_limit: float | Mapping[str, float] | None = ...,
    reward_weights: Iterable[float] | float = ...,
    reward_shaping: Callable[..., Any] | str | None = ...,
    compute_reward: Callable[..., Any] | str | None = ...,
    late_reward: Callable[..., Any] | str | None = ...,
    reward_workers: int | None = ...,
    pending_episodes: int = ...,
    device: str = ...,
    threads: int | None = ...,
    compile: Literal['auto', 'on', 'off'] | bool = ...,
    precision: Literal['float32', 'bfloat16'] = ...,
    asynchronous: bool = ...,
    progress: bool = ...,
    track: Literal['wandb', 'mlflow'] | None = ...,
    log_every_steps: int | float | str = ...,
    log_gradients: bool = ...,
    eval_every_steps: int | float | str | None = ...,
    eval_episodes: int = ...,
    eval_max_steps: int | float | str | None = ...,
    eval_opponent: Literal['auto', 'self', 'random'] = ...,
    checkpoint_every_steps: int | float | str | None = ...,
    checkpoint_every_seconds: float | None = ...,
    keep_policy_every_steps: int | float | str = ...,
    config: str | Path | None = ...,
    callbacks: Iterable[Callback] | None = ...,
    num_envs: int = ...,
    gamma: float = ...,
    lr: float | str | Schedule = ...,
    batch_size: int = ...,
    optimizer: Literal['adam', 'radam', 'rmsprop', 'centered-rmsprop', 'sgd'] = ...,
    optimizer_eps: float = ...,
    max_grad_norm: float | None = ...,
    hidden: Iterable[int] | int = ...,
    activation: Literal['relu', 'tanh', 'elu', 'gelu', 'silu', 'leaky_relu', 'auto'] = ...,
    layer_norm: bool = ...,
    vision: Literal['auto', 'nature', 'fine', 'small', 'strided', 'gamma', 'hadamax', 'impala'] = ...,
    attention: bool = ...,
    entity_size: int | None = ...,
    entity_rounds: int = ...,
    encoder: Callable[..., Any] | str | None = ...,
    memory: Literal['gru', 'lstm'] | None = ...,
    memory_size: int = ...,
    sequence_steps: int | float | str = ...,
    remember_raw_obs: bool = ...,
    frame_stack: int = ...,
    normalize_obs: bool = ...,
    clip_obs: bool = ...,
    normalize_pixels: bool = ...,
    normalize_reward: bool = ...,
    clip_reward: bool = ...,
    curiosity: Literal['icm', 'inverse', 'rnd'] | None = ...,
    curiosity_weight: float = ...,
    curiosity_lr: float = ...,
    normalize_curiosity: bool = ...,
    risk_aversion: float = ...,
    risk_window: int | float | str = ...,
    rollout_steps: int | float | str = ...,
    epsilon: float | str | Schedule = ...,
    initial_q: float = ...,
    dueling: bool = ...,
    target_every_steps: int | float | str | None = ...,
    tau: float | None = ...,
    replay_capacity: int | float | str | None = ...,
    warmup_steps: int | float | str = ...,
    random_steps: Literal['all'] | int | float | str | None = ...,
    update_every_steps: int | float | str = ...,
    update_every_episodes: int | None = ...,
    updates_per_round: int | float | str = ...,
    burn_in_steps: int | float | str = ...,
    n_step: int | float | str | Schedule = ...,
    priority_exponent: float = ...,
    priority_offset: float = ...,
    importance_exponent: float | str | Schedule = ...,
    replay_newest: int = ...,
    replay_episodes: int | None = ...,
    hindsight: Literal['future', 'final'] | None = ...,
    hindsight_share: float = ...,
    check_hindsight: bool = ...,
    double: bool | None = ...,
    noisy: bool = ...,
    loss: Literal['huber', 'squared', 'cross-entropy', 'absolute'] = ...,
    munchausen: bool = ...,
    munchausen_bonus: float = ...,
    munchausen_temperature: float = ...,
    mixer: Literal['vdn', 'qmix'] | None = ...,
    atoms: int = ...,
    support: Iterable[float] | float = ...,
    quantiles: int = ...,
    acting_quantiles: int = ...,
    risk: float = ...,
    epochs: int = ...,
    q_lambda: float = ...,
    options: int = ...,
    option_ending: float = ...,
    option_epsilon: float | str | Schedule = ...,
    noise: Literal['gaussian', 'pink', 'ou'] = ...,
    greedy_allows_for_clipping: bool = ...,
    shared: bool = ...,
    gae_lambda: Literal['auto'] | float = ...,
    return_lambda: float | None = ...,
    entropy_weight: float | str | Schedule = ...,
    value_weight: float = ...,
    initial_log_std: float = ...,
    critic_lr: float | str | Schedule | None = ...,
    log_std_drop: float | str | Schedule | None = ...,
    saturation_weight: float = ...,
    clip: float | str | Schedule = ...,
    clip_value: bool = ...,
    normalize_advantage: Literal['batch', 'rollout', 'off'] | bool = ...,
    target_kl: float | None = ...,
    kl_mode: Literal['stop', 'skip-actor'] = ...,
    max_kl: float | str | Schedule = ...,
    damping: float = ...,
    cg_steps: int | float | str = ...,
    search_steps: int | float | str = ...,
    search_factor: float = ...,
    switching_cost: float = ...,
    base: Literal['ppo', 'a2c'] = ...,
    option_entropy_weight: float | str | Schedule = ...,
    noise_std: float | str | Schedule = ...,
    actor_every_updates: int | float | str = ...,
    smoothing_std: float = ...,
    smoothing_clip: float = ...,
    critic_hidden: Iterable[int] | int | None = ...,
    alpha: float = ...,
    learn_alpha: bool = ...,
    target_entropy: float | None = ...,
    entropy_share: float = ...,
    critics: int = ...,
    dropped_quantiles: int = ...,
    adam_beta1: float = ...,
    renorm_after_batches: int = ...,
    dropout: float = ...,
    critic_layer_norm: bool = ...,
    longest_noise_steps: int | float | str = ...,
    members: int = ...,
    mask_probability: float = ...,
    backup_temperature: float = ...,
    disagreement: Literal['own-action', 'each-action'] = ...,
    exploration: Literal['ucb', 'random'] = ...,
    optimism: float = ...,
    evaluation: Literal['mean', 'random'] = ...,
    member: int | None = ...,
    actors: int = ...,
    depth: int = ...,
    train_actors: Literal['all', 'chosen'] = ...,
    train_model: Literal['value', 'latent'] = ...,
    residual_weight: float = ...,
    residual_form: Literal['bidirectional', 'online-online', 'target-online', 'online-target', 'target-target'] = ...,
    model_lr: float | str | Schedule = ...,
    weight_decay: float = ...,
    critic_grad_norm: float = ...,
    target_every_updates: int | float | str = ...,
    model_updates: int | float | str = ...,
    model_steps: int | float | str = ...,
    reward_weight: float = ...,
    ending_weight: float = ...,
    logit_weight: float = ...,
    shift_pixels: int = ...,
    rho_clip: float | None = ...,
    value_rho_clip: float | None = ...,
    emphasis_lambda: float = ...,
    trace_rho_clip: float | None = ...,
    gamma_hat: float = ...,
    shift_lambda: float = ...,
    ratio_clip: float | None = ...,
    normalization_weight: float = ...,
    center_values: bool = ...,
    extra_transitions: int = ...,
    advantage_gamma: float | None = ...,
    horizon: int = ...,
    horizons: int | None = ...,
    least_std: float = ...,
    held_out_share: float = ...,
    best_share: float = ...,
    expectile: float = ...,
    advantage_weight: float = ...,
    degrees_of_freedom: float | None = ...,
    q_weight: float = ...,
    penalty_weight: float = ...,
    jobs: int | None = ...,
    vectorize: bool = ...,
    **unknown: NoSuchSetting,
) -> Run:
    """Trains an algorithm on an environment, or continues the run that is in `out`.

    `algorithm` is a name, an agent class, or "auto", which chooses the algorithm and its settings by a race.
    `env` is an id, a class or function that makes environments,
    `file.py:name`, or an instance; a list is a curriculum, which gives each member an equal part of the steps.
    Without one, it learns from `data` alone.
    Settings come from the environment's preset over the algorithm's defaults, then the TOML file `config`, then the
    keywords. A run that is continued keeps its own values where none are given. `canter train ALGORITHM --help` lists
    them. Under torchrun, all ranks share the one run.

    :param steps: The budget: calls of an environment's step, summed over the copies.
    :param stop_at_return: The run is finished once an evaluation's mean return is at least this.
    :param stop_after_seconds: Save and stop after training this long. The same command goes on.
    :param seed: Every random stream of the run derives from it.
    :param out: The run's folder; an existing run there is continued. None: a new one under runs/.
    :param preset: Tuned settings to start from: auto (the environment's, if any), none, or a name.
    :param init_from: A run's folder or a policy file, whose weights a new run starts from.
    :param changed_sensors: Inputs added or removed since init_from; old=new renames one.
    :param restart: Move the run in `out` aside, and start again.
    :param allow_code_change: Continue the run although your code was edited.
    :param env_kwargs: Arguments for building the environment.
    :param wrappers: Applied in order, to the evaluation environment too.
    :param eval_env: Another environment to evaluate on, such as held-out data.
    :param eval_env_kwargs: eval_env's arguments, or changes to env_kwargs.
    :param env_workers: Processes that step the environments; 0 for none. auto: if safe and quicker.
    :param masks: Obey an action mask if there is one. Text names the method or key that gives it.
    :param critic_only: Observation keys that only the critic sees, so that the policy needs none.
    :param drop_keys: Observation keys to ignore.
    :param layouts: By key: channels_first, channels_last, vector or set.
    :param capacity: The most entities in a Sequence or a Graph: one number, or one for each by name.
    :param points_to: A set in the observation. The action is then the choice of one of its entities.
    :param mission: Read the mission of a MiniGrid or BabyAI id, where that varies.
    :param info_keys: Entries of info that the agent gets as batch.info.
    :param log_info: Entries of info to log when an episode ends.
    :param seed_globals: Give each environment seeded states of its own for random, np.random and torch.
    :param allow_normalizing_wrappers: Train through Gymnasium's, although no policy has their statistics.
    :param data: Logged steps: a file, a table, a Minari dataset, a run's folder or a canter.Dataset.
    :param columns: The data's own name for each role: obs, action, reward...
    :param updates: Without an environment: the budget, in place of steps. None: 30,000.
    :param data_share: With an environment: the share of each replayed batch that is data. 0 ignores them.
    :param teacher: A rule, a policy or a run's folder that the agent imitates, and then improves on.
    :param teacher_share: The teacher's share of the steps.
    :param cloning_updates: Behaviour cloning at the start. None: steps / 4, and at most 5,000.
    :param critic_warmup_share: After cloning, only the critic learns for this share of the run.
    :param imitation_weight: The strength of imitation after cloning.
    :param imitation_noise: The cloned policy's exploration noise, for actions scaled to -1 and 1.
    :param groups: Each group's agents, or patterns, share a policy.
    :param share_policy: Agents outside `groups` share a policy if their spaces are equal.
    :param identity: Tell a shared policy which agent it acts for.
    :param team_reward: Every agent learns from the sum of all agents' rewards.
    :param discount_per: Apply gamma at each step, or at each of an agent's turns.
    :param cost_limit: A limit on an episode's mean total of info["cost"]; or several, by key of info.
    :param reward_weights: For a reward that is a vector: what each part is worth.
    :param reward_shaping: Your function from a batch of steps to the rewards that the agent learns from.
    :param compute_reward: With hindsight: takes the place of the environment's method of that name.
    :param late_reward: Your function that scores a finished episode. For agents with a replay.
    :param reward_workers: Processes that run late_reward. None: one a core.
    :param pending_episodes: An episode's late reward is taken when this many more have ended.
    :param device: cpu, cuda, cuda:N, or auto: a GPU if there is one and the updates are large.
    :param threads: None: chosen by the size of an update.
    :param compile: auto compiles unless the run is too short to repay it.
    :param precision: bfloat16 speeds up large matrix products in updates.
    :param asynchronous: Learn in a second thread while the environments step, on slightly older weights.
    :param progress: Show progress and a summary.
    :param track: Also send the settings, the metrics and the final policy there.
    :param log_every_steps: Steps between two rows of metrics.csv.
    :param log_gradients: Also log the length of each layer's gradient, as grad_norm/LAYER.
    :param eval_every_steps: 0: never evaluate. None: a tenth of the run, and at least 5,000.
    :param eval_episodes: Episodes in each evaluation.
    :param eval_max_steps: An evaluation plays only as many of them as fit in this many steps.
    :param eval_opponent: For several agents. auto: random, if they compete.
    :param checkpoint_every_steps: 0: not by steps. None: 100,000, but at most every 10 seconds.
    :param checkpoint_every_seconds: None: not by the clock.
    :param keep_policy_every_steps: Keep a copy of the policy this often; 0 for never.
    :param config: A TOML file of settings, which the keywords override.
    :param callbacks: Your own code, which is called during training.
    :param num_envs: Copies of the environment, stepped together.
    :param gamma: How much a reward one step later is worth.
    :param lr: The learning rate. For trpo: The critic's learning rate.
    :param batch_size: Transitions in one update. For trpo: Transitions in one update of the critic. The actor's has the whole rollout.
    :param optimizer: How gradients move the weights.
    :param optimizer_eps: Added to the optimiser's divisor.
    :param max_grad_norm: Longer gradients are shortened to this length.
    :param hidden: The widths of the hidden layers. For iqn: The widths of the hidden layers. The last follows the fraction's entry. For flash-sac: The actor's residual blocks, which all have one width. For ace: The first is the latent state, which all the networks share. For mrq: The hidden widths of each network. The last is the latent state's.
    :param activation: What follows each hidden layer. For a2c, ppo, trpo and others: auto: relu with images, or tanh. For mrq: What follows each hidden layer, but for the actor's, which have a ReLU.
    :param layer_norm: Normalise each hidden layer before its activation.
    :param vision: The convolutional network for images; auto picks one that fits.
    :param attention: The entities of a set attend to each other before they are pooled.
    :param entity_size: The width of each entity's layers. None: 64, or 32 with attention or links.
    :param entity_rounds: Rounds of attention, and of messages along a graph's links.
    :param encoder: Your own network before the hidden layers, built as encoder(shapes).
    :param memory: A recurrent cell, for tasks that one observation does not describe.
    :param memory_size: The width of the recurrent cell.
    :param sequence_steps: With memory: how far back gradients reach.
    :param remember_raw_obs: Memory and frame stacks keep the Obs that `act` was given, not a changed copy.
    :param frame_stack: The agent sees this many of the latest observations.
    :param normalize_obs: Standardise numbers by their running mean and deviation.
    :param clip_obs: Cut standardised numbers off at 10 deviations, instead of compressing what lies beyond.
    :param normalize_pixels: Standardise each pixel too, so that what moves stands out from a fixed background.
    :param normalize_reward: Divide rewards by the running deviation of their discounted sum.
    :param clip_reward: Learn from the sign of each reward. Reported returns stay raw.
    :param curiosity: Reward steps that a learned model predicts badly. Returns stay raw.
    :param curiosity_weight: The reward for one unit of the curiosity model's error.
    :param curiosity_lr: The curiosity model's learning rate.
    :param normalize_curiosity: Divide the curiosity model's error by its running deviation.
    :param risk_aversion: Maximise the mean of a step's reward, less this times its variance.
    :param risk_window: The latest steps that give risk_aversion its mean.
    :param rollout_steps: For q-learning, naive-q, nstep-dqn and others: Steps of each environment between two rounds of learning.
    :param epsilon: For q-learning, naive-q, dqn and others: The share of random actions. For option-critic: The share of options that are chosen at random.
    :param initial_q: For q-learning: What the table starts with. A high value makes every action get tried.
    :param dueling: For naive-q, dqn, c51 and others: Learn the observation's value and each action's advantage apart.
    :param target_every_steps: For dqn, c51, qr-dqn and others: Steps between two copies of the network into the target. For ddpg, td3, sac and others: Hard targets instead: steps between two whole copies.
    :param tau: For dqn, c51, qr-dqn and others: Soft targets instead: the share of the network mixed in after each update. For ddpg, sac, tqc and others: The share of each network mixed into its target after each update. For td3, mvpi, td3-bc: The share of each network mixed into its target after each update of the actor.
    :param replay_capacity: Observations kept. None: a million, or as many as fit in 2 GB.
    :param warmup_steps: Do not learn for this long.
    :param random_steps: Steps of random actions. None: warmup_steps.
    :param update_every_steps: Steps between two rounds of learning.
    :param update_every_episodes: Count episodes between two rounds, instead of steps.
    :param updates_per_round: Updates in each round. For droq: Updates of the critics in each round. The actor gets one.
    :param burn_in_steps: Steps that refresh the memory before each sequence.
    :param n_step: Sum this many rewards before bootstrapping. A schedule's values are rounded. For ace: Sum this many rewards before bootstrapping. The model takes them for one. For td3-bc, cql: More would value the logged actions that follow.
    :param priority_exponent: Prioritised replay: above 0, draw transitions by their error to this power.
    :param priority_offset: Added to each error of prioritised replay, so that all can be drawn. For mrq: Added to each error, which counts as at least 1.
    :param importance_exponent: Prioritised replay's beta.
    :param replay_newest: Each batch has this many of the newest transitions (combined replay).
    :param replay_episodes: Draw only from this many of the latest finished episodes.
    :param hindsight: Replay steps with a goal that their episode achieved later, or at its end.
    :param hindsight_share: The share of each batch whose goals hindsight relabels.
    :param check_hindsight: With hindsight: refuse a compute_reward that contradicts the real rewards.
    :param double: For dqn, c51, qr-dqn and others: Double Q-learning. None: on, unless munchausen is.
    :param noisy: For dqn, c51, qr-dqn and others: Explore by learned noise in the weights, instead of by epsilon.
    :param loss: For dqn, qr-dqn, iqn and others: The loss on the TD error. Huber's plays down rare disasters. For c51, rainbow: The only one.
    :param munchausen: For dqn, c51, qr-dqn and others: Add the action's log-probability to its reward, and entropy to the next value.
    :param munchausen_bonus: For dqn, c51, qr-dqn and others: The weight of Munchausen's log-probability in the reward.
    :param munchausen_temperature: For dqn, c51, qr-dqn and others: The temperature of Munchausen's softmax policy.
    :param mixer: For dqn, c51, qr-dqn and others: With several agents: learn the team's value, as a mix of theirs.
    :param atoms: For c51, rainbow, flash-sac: How many possible returns the distribution has.
    :param support: For c51, rainbow, flash-sac: The lowest and the highest atom, in scaled rewards.
    :param quantiles: For qr-dqn, quota, quota-continuous: How many quantiles are learned for each action. For iqn: Fractions drawn for the prediction, and as many for the target. For tqc: How many quantiles each critic learns.
    :param acting_quantiles: For iqn: Fractions over which an action's value is averaged.
    :param risk: For iqn: Act on this lowest share of returns (CVaR).
    :param epochs: For pqn, ppo, ppo-td and others: Passes over each rollout. For trpo: The critic's passes over each rollout. For dac: Passes over each rollout, for each level.
    :param q_lambda: For pqn: From one-step targets at 0 to whole returns at 1.
    :param options: For quota, quota-continuous: Windows of quantiles to choose among. For option-critic, dac: How many options are learned.
    :param option_ending: For quota, quota-continuous: The chance that an option ends at each step.
    :param option_epsilon: For quota, quota-continuous: The share of options that are chosen at random.
    :param noise: For a2c, ppo, trpo and others: Exploration noise: independent, or correlated in time. For ddpg, td3, quota-continuous and others: Fresh, or correlated in time.
    :param greedy_allows_for_clipping: For a2c, ppo, trpo and others: Act greedily by the mean of the clipped samples, not the Gaussian's.
    :param shared: For a2c, ppo, trpo and others: Actor and critic are two heads on one body.
    :param gae_lambda: For a2c, trpo, dac: GAE's lambda: from one-step errors at 0 to whole returns at 1. For ppo, ppo-td, ppo-fhtd and others: auto adapts it, from 0.67 to 0.98.
    :param return_lambda: For a2c, ppo, trpo and others: The lambda of the critic's target. None: as gae_lambda.
    :param entropy_weight: For a2c, ppo, trpo and others: The weight of the entropy bonus. For option-critic, dac: The weight of the entropy bonus within options.
    :param value_weight: For a2c, ppo, trpo and others: The weight of half the critic's squared error. For ace: The weight of the critic's loss beside the actors', in their shared layer.
    :param initial_log_std: For a2c, ppo, trpo and others: The Gaussian's log deviation at the start, with bounds at -1 and 1.
    :param critic_lr: For ppo, ppo-td, ppo-fhtd and others: Gives the critic an optimiser of its own. None: one for both networks. For ddpg, td3, quota-continuous and others: The critic's own learning rate. None: as lr.
    :param log_std_drop: For ppo, ppo-td, ppo-fhtd and others: Caps the log deviation at initial_log_std less this.
    :param saturation_weight: For ppo, ppo-td, ppo-fhtd and others: The penalty on a Gaussian's mean that lies far beyond its bounds. For ddpg, td3, quota-continuous and others: Keeps the actor off the flat ends of its tanh, where it would stick. For mrq: The penalty on the actor's squared outputs, with continuous actions.
    :param clip: For ppo, dac, ppo-td and others: How far from 1 the ratio of new to old probability is rewarded.
    :param clip_value: For ppo, ppo-td, ppo-fhtd and others: Clip the change of the critic's value by `clip` too.
    :param normalize_advantage: For ppo, ppo-td, ppo-fhtd and others: Over what advantages are standardised. For iql: Without it, advantage_weight is the paper's beta, per unit of reward.
    :param target_kl: For ppo, ppo-td, ppo-fhtd and others: The policy takes no step once it is 1.5 times this far from the old.
    :param kl_mode: For ppo, ppo-td, ppo-fhtd and others: At target_kl: stop both networks, or only the actor.
    :param max_kl: For trpo: The mean KL divergence from the old policy that a step may have.
    :param damping: For trpo: Added to the diagonal of the Fisher matrix.
    :param cg_steps: For trpo: Iterations of the conjugate gradients that find the step's direction.
    :param search_steps: For trpo: How many step lengths the line search tries.
    :param search_factor: For trpo: The line search's backtracking factor.
    :param switching_cost: For option-critic: What ending an option is charged; more makes options longer.
    :param base: For dac: What trains both levels.
    :param option_entropy_weight: For dac: The weight of the entropy bonus for the choice of option.
    :param noise_std: For ddpg, td3, quota-continuous and others: The exploration noise's deviation, with bounds at -1 and 1.
    :param actor_every_updates: For td3, mvpi, td3-bc: Updates of the critics for each of the actor and the targets. For crossq, flash-sac: Updates of the critics for each of the actor and the temperature.
    :param smoothing_std: For td3, mvpi, mrq and others: The noise on the target's action.
    :param smoothing_clip: For td3, mvpi, mrq and others: The largest size of the noise on the target's action.
    :param critic_hidden: For sac, tqc, crossq and others: The widths of the critics' hidden layers. None: as hidden. For flash-sac: The critics' residual blocks. None: as hidden.
    :param alpha: For sac, tqc, crossq and others: The temperature at the start: what a unit of entropy is worth.
    :param learn_alpha: For sac, tqc, crossq and others: Adjust the temperature to keep the entropy at its target.
    :param target_entropy: For sac, tqc, crossq and others: None: -1 for each continuous dimension, and see entropy_share. For flash-sac: None: that of a Gaussian with a deviation of 0.15.
    :param entropy_share: For sac, tqc, crossq and others: Discrete target entropy, as a share of its most.
    :param critics: For tqc: How many critics there are.
    :param dropped_quantiles: For tqc: How many of the highest pooled quantiles the target leaves out.
    :param adam_beta1: For crossq: The decay of Adam's mean gradient.
    :param renorm_after_batches: For crossq: Batches of plain batch normalisation, before renormalisation.
    :param dropout: For droq: The share of the critics' hidden units that a pass drops.
    :param critic_layer_norm: For droq: As layer_norm, for the critics alone.
    :param longest_noise_steps: For flash-sac: The most steps for which exploration repeats its noise.
    :param members: For sunrise: How many learners there are, each with an actor, two critics and a temperature.
    :param mask_probability: For sunrise: The chance that a member learns from a transition. One always does.
    :param backup_temperature: For sunrise: How steeply a target's weight falls as the critics disagree.
    :param disagreement: For sunrise: Which next actions critics compare at.
    :param exploration: For sunrise: The most promising proposal, or one member for each episode.
    :param optimism: For sunrise: What ucb adds to a proposal's mean value, in deviations.
    :param evaluation: For sunrise: The mean action, or a sample from a random member each step.
    :param member: For sunrise: Only this one acts. They count from 0.
    :param actors: For ace: How many actors propose an action.
    :param depth: For ace: Steps of the model before a value is taken; 0 is Ensemble-DDPG.
    :param train_actors: For ace: On each sample; "chosen" is ACE-Alt.
    :param train_model: For ace: "latent" predicts it, and searches only to act: TM-ACE.
    :param residual_weight: For bi-res-ddpg: The weight of the backward loss: 0 is DDPG, 1 the residual gradient.
    :param residual_form: For bi-res-ddpg: The ablations have one error: the networks that value s', and then s.
    :param model_lr: For mrq: The model's learning rate.
    :param weight_decay: For mrq: Each step shrinks the weights by this share of its rate.
    :param critic_grad_norm: For mrq: The critics' gradients are shortened to this length.
    :param target_every_updates: For mrq: Updates between two copies of all networks into their targets.
    :param model_updates: For mrq: Updates of the model after each copy into the targets.
    :param model_steps: For mrq: How far the model is rolled out in its loss.
    :param reward_weight: For mrq: The weight of the predicted reward in the model's loss.
    :param ending_weight: For mrq: The weight of the predicted termination in the model's loss.
    :param logit_weight: For mrq: The penalty on the actor's squared logits, if all actions are discrete.
    :param shift_pixels: For mrq: A batch's images, if at least 36 wide, are moved at random by up to this.
    :param rho_clip: For off-pac, emphatic-ac, geoff-pac and others: The largest importance ratio in the actor's step.
    :param value_rho_clip: For off-pac, emphatic-ac, geoff-pac and others: The largest importance ratio in the critic's step.
    :param emphasis_lambda: For emphatic-ac, geoff-pac: From Off-PAC's weights at 0 to the whole trace at 1.
    :param trace_rho_clip: For emphatic-ac, geoff-pac: The largest importance ratio within traces.
    :param gamma_hat: For geoff-pac: From the behaviour's states at 0 to the policy's near 1.
    :param shift_lambda: For geoff-pac: How far back the ratio's own gradient is traced.
    :param ratio_clip: For geoff-pac: The largest ratio of states in the actor's step.
    :param normalization_weight: For geoff-pac: The weight of the loss that holds the state ratio's mean at 1.
    :param center_values: For geoff-pac: The ratio's gradient is weighted by values less their running mean.
    :param extra_transitions: For ppo-td: Further actions tried in copies of the simulator.
    :param advantage_gamma: For ppo-td: The discount within advantages. None: as gamma.
    :param horizon: For ppo-fhtd: The value in advantages counts the rewards of this many steps.
    :param horizons: For ppo-fhtd: The critic learns every horizon up to this one. None: as horizon.
    :param least_std: For bc: The smallest deviation of the cloned continuous actions. For iql: The smallest deviation of continuous actions. Without an environment: 0.05.
    :param held_out_share: For bc: The share of episodes kept for validation.
    :param best_share: For bc: Clone only this share, the best by return.
    :param expectile: For iql: From the logged actions' mean value at 0.5 to their best.
    :param advantage_weight: For iql: How much more a better action is cloned. 0 is plain cloning.
    :param degrees_of_freedom: For iql: Fit actions with a Student's t of this many. None: a Gaussian.
    :param q_weight: For td3-bc: The paper's alpha: what value counts for beside cloning. 0 is plain cloning.
    :param penalty_weight: For cql: The paper's alpha, in a batch's units of reward. 0 is DQN.
    :param jobs: Candidates trained at once. None: one for each core.
    :param vectorize: Each process reuses what it has compiled for earlier candidates. It changes no result.
    """

@overload
def train(
    algorithm: type[Agent],
    env: Any = None,
    *,
    steps: int | float | str = ...,
    stop_at_return: float | None = ...,
    stop_after_seconds: float | None = ...,
    seed: int = ...,
    out: str | PathLike[str] | None = ...,
    preset: str | None = ...,
    init_from: str | PathLike[str] | None = ...,
    changed_sensors: Iterable[str | int] | str | int = ...,
    restart: bool = ...,
    allow_code_change: bool = ...,
    env_kwargs: Mapping[str, Any] = ...,
    wrappers: Iterable[Callable[..., Any] | str] | Callable[..., Any] | str = ...,
    eval_env: Any = ...,
    eval_env_kwargs: Mapping[str, Any] = ...,
    env_workers: Literal['auto'] | int = ...,
    masks: bool | str = ...,
    critic_only: Iterable[str] | str = ...,
    drop_keys: Iterable[str] | str = ...,
    layouts: Mapping[str, str] = ...,
    capacity: int | float | str | Mapping[str, int | float | str] | None = ...,
    points_to: str | None = ...,
    mission: bool = ...,
    info_keys: Iterable[str] | str = ...,
    log_info: Iterable[str] | str = ...,
    seed_globals: bool = ...,
    allow_normalizing_wrappers: bool = ...,
    data: Any = ...,
    columns: Mapping[str, Any] = ...,
    updates: int | float | str | None = ...,
    data_share: float = ...,
    teacher: Any = ...,
    teacher_share: float | str | Schedule = ...,
    cloning_updates: int | float | str | None = ...,
    critic_warmup_share: float = ...,
    imitation_weight: float | str | Schedule = ...,
    imitation_noise: float = ...,
    groups: Mapping[str, Any] = ...,
    share_policy: bool = ...,
    identity: bool = ...,
    team_reward: bool = ...,
    discount_per: Literal['step', 'decision'] = ...,
    cost_limit: float | Mapping[str, float] | None = ...,
    reward_weights: Iterable[float] | float = ...,
    reward_shaping: Callable[..., Any] | str | None = ...,
    compute_reward: Callable[..., Any] | str | None = ...,
    late_reward: Callable[..., Any] | str | None = ...,
    reward_workers: int | None = ...,
    pending_episodes: int = ...,
    device: str = ...,
    threads: int | None = ...,
    compile: Literal['auto', 'on', 'off'] | bool = ...,
    precision: Literal['float32', 'bfloat16'] = ...,
    asynchronous: bool = ...,
    progress: bool = ...,
    track: Literal['wandb', 'mlflow'] | None = ...,
    log_every_steps: int | float | str = ...,
    log_gradients: bool = ...,
    eval_every_steps: int | float | str | None = ...,
    eval_episodes: int = ...,
    eval_max_steps: int | float | str | None = ...,
    eval_opponent: Literal['auto', 'self', 'random'] = ...,
    checkpoint_every_steps: int | float | str | None = ...,
    checkpoint_every_seconds: float | None = ...,
    keep_policy_every_steps: int | float | str = ...,
    config: str | Path | None = ...,
    callbacks: Iterable[Callback] | None = ...,
    **settings: Any,
) -> Run:
    """Trains an algorithm on an environment, or continues the run that is in `out`.

    `algorithm` is a name, an agent class, or "auto", which chooses the algorithm and its settings by a race.
    `env` is an id, a class or function that makes environments,
    `file.py:name`, or an instance; a list is a curriculum, which gives each member an equal part of the steps.
    Without one, it learns from `data` alone.
    Settings come from the environment's preset over the algorithm's defaults, then the TOML file `config`, then the
    keywords. A run that is continued keeps its own values where none are given. `canter train ALGORITHM --help` lists
    them. Under torchrun, all ranks share the one run.

    :param steps: The budget: calls of an environment's step, summed over the copies.
    :param stop_at_return: The run is finished once an evaluation's mean return is at least this.
    :param stop_after_seconds: Save and stop after training this long. The same command goes on.
    :param seed: Every random stream of the run derives from it.
    :param out: The run's folder; an existing run there is continued. None: a new one under runs/.
    :param preset: Tuned settings to start from: auto (the environment's, if any), none, or a name.
    :param init_from: A run's folder or a policy file, whose weights a new run starts from.
    :param changed_sensors: Inputs added or removed since init_from; old=new renames one.
    :param restart: Move the run in `out` aside, and start again.
    :param allow_code_change: Continue the run although your code was edited.
    :param env_kwargs: Arguments for building the environment.
    :param wrappers: Applied in order, to the evaluation environment too.
    :param eval_env: Another environment to evaluate on, such as held-out data.
    :param eval_env_kwargs: eval_env's arguments, or changes to env_kwargs.
    :param env_workers: Processes that step the environments; 0 for none. auto: if safe and quicker.
    :param masks: Obey an action mask if there is one. Text names the method or key that gives it.
    :param critic_only: Observation keys that only the critic sees, so that the policy needs none.
    :param drop_keys: Observation keys to ignore.
    :param layouts: By key: channels_first, channels_last, vector or set.
    :param capacity: The most entities in a Sequence or a Graph: one number, or one for each by name.
    :param points_to: A set in the observation. The action is then the choice of one of its entities.
    :param mission: Read the mission of a MiniGrid or BabyAI id, where that varies.
    :param info_keys: Entries of info that the agent gets as batch.info.
    :param log_info: Entries of info to log when an episode ends.
    :param seed_globals: Give each environment seeded states of its own for random, np.random and torch.
    :param allow_normalizing_wrappers: Train through Gymnasium's, although no policy has their statistics.
    :param data: Logged steps: a file, a table, a Minari dataset, a run's folder or a canter.Dataset.
    :param columns: The data's own name for each role: obs, action, reward...
    :param updates: Without an environment: the budget, in place of steps. None: 30,000.
    :param data_share: With an environment: the share of each replayed batch that is data. 0 ignores them.
    :param teacher: A rule, a policy or a run's folder that the agent imitates, and then improves on.
    :param teacher_share: The teacher's share of the steps.
    :param cloning_updates: Behaviour cloning at the start. None: steps / 4, and at most 5,000.
    :param critic_warmup_share: After cloning, only the critic learns for this share of the run.
    :param imitation_weight: The strength of imitation after cloning.
    :param imitation_noise: The cloned policy's exploration noise, for actions scaled to -1 and 1.
    :param groups: Each group's agents, or patterns, share a policy.
    :param share_policy: Agents outside `groups` share a policy if their spaces are equal.
    :param identity: Tell a shared policy which agent it acts for.
    :param team_reward: Every agent learns from the sum of all agents' rewards.
    :param discount_per: Apply gamma at each step, or at each of an agent's turns.
    :param cost_limit: A limit on an episode's mean total of info["cost"]; or several, by key of info.
    :param reward_weights: For a reward that is a vector: what each part is worth.
    :param reward_shaping: Your function from a batch of steps to the rewards that the agent learns from.
    :param compute_reward: With hindsight: takes the place of the environment's method of that name.
    :param late_reward: Your function that scores a finished episode. For agents with a replay.
    :param reward_workers: Processes that run late_reward. None: one a core.
    :param pending_episodes: An episode's late reward is taken when this many more have ended.
    :param device: cpu, cuda, cuda:N, or auto: a GPU if there is one and the updates are large.
    :param threads: None: chosen by the size of an update.
    :param compile: auto compiles unless the run is too short to repay it.
    :param precision: bfloat16 speeds up large matrix products in updates.
    :param asynchronous: Learn in a second thread while the environments step, on slightly older weights.
    :param progress: Show progress and a summary.
    :param track: Also send the settings, the metrics and the final policy there.
    :param log_every_steps: Steps between two rows of metrics.csv.
    :param log_gradients: Also log the length of each layer's gradient, as grad_norm/LAYER.
    :param eval_every_steps: 0: never evaluate. None: a tenth of the run, and at least 5,000.
    :param eval_episodes: Episodes in each evaluation.
    :param eval_max_steps: An evaluation plays only as many of them as fit in this many steps.
    :param eval_opponent: For several agents. auto: random, if they compete.
    :param checkpoint_every_steps: 0: not by steps. None: 100,000, but at most every 10 seconds.
    :param checkpoint_every_seconds: None: not by the clock.
    :param keep_policy_every_steps: Keep a copy of the policy this often; 0 for never.
    :param config: A TOML file of settings, which the keywords override.
    :param callbacks: Your own code, which is called during training.
    """

@overload
def compare(
    algorithms: object,
    envs: Any = None,
    *,
    against: str | Iterable[str] | None = ...,
    score: str | None = ...,
    out: str | PathLike[str] | None = ...,
    jobs: int | None = ...,
    vectorize: bool = ...,
    scheduler: Any = ...,
    index: int | None = ...,
    dry_run: Literal[False] = ...,
    progress: bool = ...,
    seeds: int | Iterable[int] = ...,
    best: bool = ...,
    score_episodes: int = ...,
    score_seed: int = ...,
    score_sampled: bool = ...,
    restart: bool = ...,
    steps: int | float | str = ...,
    stop_at_return: float | None = ...,
    preset: str | None = ...,
    init_from: str | PathLike[str] | None = ...,
    changed_sensors: Iterable[str | int] | str | int = ...,
    allow_code_change: bool = ...,
    env_kwargs: Mapping[str, Any] = ...,
    wrappers: Iterable[Callable[..., Any] | str] | Callable[..., Any] | str = ...,
    eval_env: Any = ...,
    eval_env_kwargs: Mapping[str, Any] = ...,
    env_workers: Literal['auto'] | int = ...,
    masks: bool | str = ...,
    critic_only: Iterable[str] | str = ...,
    drop_keys: Iterable[str] | str = ...,
    layouts: Mapping[str, str] = ...,
    capacity: int | float | str | Mapping[str, int | float | str] | None = ...,
    points_to: str | None = ...,
    mission: bool = ...,
    info_keys: Iterable[str] | str = ...,
    log_info: Iterable[str] | str = ...,
    seed_globals: bool = ...,
    allow_normalizing_wrappers: bool = ...,
    data: Any = ...,
    columns: Mapping[str, Any] = ...,
    updates: int | float | str | None = ...,
    data_share: float = ...,
    teacher: Any = ...,
    teacher_share: float | str | Schedule = ...,
    cloning_updates: int | float | str | None = ...,
    critic_warmup_share: float = ...,
    imitation_weight: float | str | Schedule = ...,
    imitation_noise: float = ...,
    groups: Mapping[str, Any] = ...,
    share_policy: bool = ...,
    identity: bool = ...,
    team_reward: bool = ...,
    discount_per: Literal['step', 'decision'] = ...,
    cost_limit: float | Mapping[str, float] | None = ...,
    reward_weights: Iterable[float] | float = ...,
    reward_shaping: Callable[..., Any] | str | None = ...,
    compute_reward: Callable[..., Any] | str | None = ...,
    late_reward: Callable[..., Any] | str | None = ...,
    reward_workers: int | None = ...,
    pending_episodes: int = ...,
    device: str = ...,
    threads: int | None = ...,
    compile: Literal['auto', 'on', 'off'] | bool = ...,
    precision: Literal['float32', 'bfloat16'] = ...,
    asynchronous: bool = ...,
    track: Literal['wandb', 'mlflow'] | None = ...,
    log_every_steps: int | float | str = ...,
    log_gradients: bool = ...,
    eval_every_steps: int | float | str | None = ...,
    eval_episodes: int = ...,
    eval_max_steps: int | float | str | None = ...,
    eval_opponent: Literal['auto', 'self', 'random'] = ...,
    checkpoint_every_steps: int | float | str | None = ...,
    checkpoint_every_seconds: float | None = ...,
    keep_policy_every_steps: int | float | str = ...,
    grid: Mapping[str, Any] | None = ...,
    config: str | Path | None = ...,
    callbacks: Iterable[Callback] | None = ...,
    num_envs: int = ...,
    gamma: float = ...,
    lr: float | str | Schedule = ...,
    batch_size: int = ...,
    optimizer: Literal['adam', 'radam', 'rmsprop', 'centered-rmsprop', 'sgd'] = ...,
    optimizer_eps: float = ...,
    max_grad_norm: float | None = ...,
    hidden: Iterable[int] | int = ...,
    activation: Literal['relu', 'tanh', 'elu', 'gelu', 'silu', 'leaky_relu', 'auto'] = ...,
    layer_norm: bool = ...,
    vision: Literal['auto', 'nature', 'fine', 'small', 'strided', 'gamma', 'hadamax', 'impala'] = ...,
    attention: bool = ...,
    entity_size: int | None = ...,
    entity_rounds: int = ...,
    encoder: Callable[..., Any] | str | None = ...,
    memory: Literal['gru', 'lstm'] | None = ...,
    memory_size: int = ...,
    sequence_steps: int | float | str = ...,
    remember_raw_obs: bool = ...,
    frame_stack: int = ...,
    normalize_obs: bool = ...,
    clip_obs: bool = ...,
    normalize_pixels: bool = ...,
    normalize_reward: bool = ...,
    clip_reward: bool = ...,
    curiosity: Literal['icm', 'inverse', 'rnd'] | None = ...,
    curiosity_weight: float = ...,
    curiosity_lr: float = ...,
    normalize_curiosity: bool = ...,
    risk_aversion: float = ...,
    risk_window: int | float | str = ...,
    rollout_steps: int | float | str = ...,
    epsilon: float | str | Schedule = ...,
    initial_q: float = ...,
    dueling: bool = ...,
    target_every_steps: int | float | str | None = ...,
    tau: float | None = ...,
    replay_capacity: int | float | str | None = ...,
    warmup_steps: int | float | str = ...,
    random_steps: Literal['all'] | int | float | str | None = ...,
    update_every_steps: int | float | str = ...,
    update_every_episodes: int | None = ...,
    updates_per_round: int | float | str = ...,
    burn_in_steps: int | float | str = ...,
    n_step: int | float | str | Schedule = ...,
    priority_exponent: float = ...,
    priority_offset: float = ...,
    importance_exponent: float | str | Schedule = ...,
    replay_newest: int = ...,
    replay_episodes: int | None = ...,
    hindsight: Literal['future', 'final'] | None = ...,
    hindsight_share: float = ...,
    check_hindsight: bool = ...,
    double: bool | None = ...,
    noisy: bool = ...,
    loss: Literal['huber', 'squared', 'cross-entropy', 'absolute'] = ...,
    munchausen: bool = ...,
    munchausen_bonus: float = ...,
    munchausen_temperature: float = ...,
    mixer: Literal['vdn', 'qmix'] | None = ...,
    atoms: int = ...,
    support: Iterable[float] | float = ...,
    quantiles: int = ...,
    acting_quantiles: int = ...,
    risk: float = ...,
    epochs: int = ...,
    q_lambda: float = ...,
    options: int = ...,
    option_ending: float = ...,
    option_epsilon: float | str | Schedule = ...,
    noise: Literal['gaussian', 'pink', 'ou'] = ...,
    greedy_allows_for_clipping: bool = ...,
    shared: bool = ...,
    gae_lambda: Literal['auto'] | float = ...,
    return_lambda: float | None = ...,
    entropy_weight: float | str | Schedule = ...,
    value_weight: float = ...,
    initial_log_std: float = ...,
    critic_lr: float | str | Schedule | None = ...,
    log_std_drop: float | str | Schedule | None = ...,
    saturation_weight: float = ...,
    clip: float | str | Schedule = ...,
    clip_value: bool = ...,
    normalize_advantage: Literal['batch', 'rollout', 'off'] | bool = ...,
    target_kl: float | None = ...,
    kl_mode: Literal['stop', 'skip-actor'] = ...,
    max_kl: float | str | Schedule = ...,
    damping: float = ...,
    cg_steps: int | float | str = ...,
    search_steps: int | float | str = ...,
    search_factor: float = ...,
    switching_cost: float = ...,
    base: Literal['ppo', 'a2c'] = ...,
    option_entropy_weight: float | str | Schedule = ...,
    noise_std: float | str | Schedule = ...,
    actor_every_updates: int | float | str = ...,
    smoothing_std: float = ...,
    smoothing_clip: float = ...,
    critic_hidden: Iterable[int] | int | None = ...,
    alpha: float = ...,
    learn_alpha: bool = ...,
    target_entropy: float | None = ...,
    entropy_share: float = ...,
    critics: int = ...,
    dropped_quantiles: int = ...,
    adam_beta1: float = ...,
    renorm_after_batches: int = ...,
    dropout: float = ...,
    critic_layer_norm: bool = ...,
    longest_noise_steps: int | float | str = ...,
    members: int = ...,
    mask_probability: float = ...,
    backup_temperature: float = ...,
    disagreement: Literal['own-action', 'each-action'] = ...,
    exploration: Literal['ucb', 'random'] = ...,
    optimism: float = ...,
    evaluation: Literal['mean', 'random'] = ...,
    member: int | None = ...,
    actors: int = ...,
    depth: int = ...,
    train_actors: Literal['all', 'chosen'] = ...,
    train_model: Literal['value', 'latent'] = ...,
    residual_weight: float = ...,
    residual_form: Literal['bidirectional', 'online-online', 'target-online', 'online-target', 'target-target'] = ...,
    model_lr: float | str | Schedule = ...,
    weight_decay: float = ...,
    critic_grad_norm: float = ...,
    target_every_updates: int | float | str = ...,
    model_updates: int | float | str = ...,
    model_steps: int | float | str = ...,
    reward_weight: float = ...,
    ending_weight: float = ...,
    logit_weight: float = ...,
    shift_pixels: int = ...,
    rho_clip: float | None = ...,
    value_rho_clip: float | None = ...,
    emphasis_lambda: float = ...,
    trace_rho_clip: float | None = ...,
    gamma_hat: float = ...,
    shift_lambda: float = ...,
    ratio_clip: float | None = ...,
    normalization_weight: float = ...,
    center_values: bool = ...,
    extra_transitions: int = ...,
    advantage_gamma: float | None = ...,
    horizon: int = ...,
    horizons: int | None = ...,
    least_std: float = ...,
    held_out_share: float = ...,
    best_share: float = ...,
    expectile: float = ...,
    advantage_weight: float = ...,
    degrees_of_freedom: float | None = ...,
    q_weight: float = ...,
    penalty_weight: float = ...,
    **unknown: NoSuchSetting,
) -> Study:
    """Trains each algorithm on each environment with several seeds, and scores the policies on the same episodes.

    `algorithms` lists names, agent classes and baselines, which are "random" or any callable from an observation to
    an action. `envs` is one environment or a list, in which an inner list is a curriculum. Either may be a dict from
    labels to those, or to dicts with settings of their own: `{"Double": {"algorithm": "dqn", "double": True}}`.

    The keywords are those of `train`, with `seeds`, `grid={"lr": [1e-3, 3e-4]}`, `jobs`, `scheduler` and the rest that
    `canter study --help` lists. `against="ppo"` tests the other methods only against that one, and `score` judges by
    the "area" under the learning curve or by a logged number. The same call with the same `out` skips what is
    finished and resumes the rest.

    `grid={"env_kwargs.size": [4, 8]}` varies one argument of an environment. Each run gets its own copies of any
    `callbacks`, and each seed its own copy of a baseline. With `dry_run`, nothing is returned.

    :param against: Test the other methods against this one or these, and no other pair.
    :param score: Judge by return, area, a logged COLUMN or area:COLUMN. A leading - prefers low values.
    :param out: The study's folder; what is there is continued.
    :param jobs: Runs at once. None: all that the cores or the GPUs hold.
    :param vectorize: Train runs that differ only in seed or schedules side by side, in one process.
    :param scheduler: The address of a Dask scheduler to run on.
    :param index: Only the run with this number, for job arrays.
    :param dry_run: Check the runs and list them with their numbers, but start none.
    :param progress: Show the study's progress.
    :param seeds: How many seeds, from 0; or a list of them.
    :param best: Score each run's best-evaluated policy, in place of its final one.
    :param score_episodes: Episodes on which each run is scored.
    :param score_seed: Chooses those episodes, which are the same for all runs.
    :param score_sampled: In those episodes a trained policy draws its actions, as in training.
    :param restart: Move the earlier runs aside, and start again.
    :param steps: The budget: calls of an environment's step, summed over the copies.
    :param stop_at_return: The run is finished once an evaluation's mean return is at least this.
    :param preset: Tuned settings to start from: auto (the environment's, if any), none, or a name.
    :param init_from: A run's folder or a policy file, whose weights a new run starts from.
    :param changed_sensors: Inputs added or removed since init_from; old=new renames one.
    :param allow_code_change: Continue the run although your code was edited.
    :param env_kwargs: Arguments for building the environment.
    :param wrappers: Applied in order, to the evaluation environment too.
    :param eval_env: Another environment to evaluate on, such as held-out data.
    :param eval_env_kwargs: eval_env's arguments, or changes to env_kwargs.
    :param env_workers: Processes that step the environments; 0 for none. auto: if safe and quicker.
    :param masks: Obey an action mask if there is one. Text names the method or key that gives it.
    :param critic_only: Observation keys that only the critic sees, so that the policy needs none.
    :param drop_keys: Observation keys to ignore.
    :param layouts: By key: channels_first, channels_last, vector or set.
    :param capacity: The most entities in a Sequence or a Graph: one number, or one for each by name.
    :param points_to: A set in the observation. The action is then the choice of one of its entities.
    :param mission: Read the mission of a MiniGrid or BabyAI id, where that varies.
    :param info_keys: Entries of info that the agent gets as batch.info.
    :param log_info: Entries of info to log when an episode ends.
    :param seed_globals: Give each environment seeded states of its own for random, np.random and torch.
    :param allow_normalizing_wrappers: Train through Gymnasium's, although no policy has their statistics.
    :param data: Logged steps: a file, a table, a Minari dataset, a run's folder or a canter.Dataset.
    :param columns: The data's own name for each role: obs, action, reward...
    :param updates: Without an environment: the budget, in place of steps. None: 30,000.
    :param data_share: With an environment: the share of each replayed batch that is data. 0 ignores them.
    :param teacher: A rule, a policy or a run's folder that the agent imitates, and then improves on.
    :param teacher_share: The teacher's share of the steps.
    :param cloning_updates: Behaviour cloning at the start. None: steps / 4, and at most 5,000.
    :param critic_warmup_share: After cloning, only the critic learns for this share of the run.
    :param imitation_weight: The strength of imitation after cloning.
    :param imitation_noise: The cloned policy's exploration noise, for actions scaled to -1 and 1.
    :param groups: Each group's agents, or patterns, share a policy.
    :param share_policy: Agents outside `groups` share a policy if their spaces are equal.
    :param identity: Tell a shared policy which agent it acts for.
    :param team_reward: Every agent learns from the sum of all agents' rewards.
    :param discount_per: Apply gamma at each step, or at each of an agent's turns.
    :param cost_limit: A limit on an episode's mean total of info["cost"]; or several, by key of info.
    :param reward_weights: For a reward that is a vector: what each part is worth.
    :param reward_shaping: Your function from a batch of steps to the rewards that the agent learns from.
    :param compute_reward: With hindsight: takes the place of the environment's method of that name.
    :param late_reward: Your function that scores a finished episode. For agents with a replay.
    :param reward_workers: Processes that run late_reward. None: one a core.
    :param pending_episodes: An episode's late reward is taken when this many more have ended.
    :param device: cpu, cuda, cuda:N, or auto: a GPU if there is one and the updates are large.
    :param threads: None: chosen by the size of an update.
    :param compile: auto compiles unless the run is too short to repay it.
    :param precision: bfloat16 speeds up large matrix products in updates.
    :param asynchronous: Learn in a second thread while the environments step, on slightly older weights.
    :param track: Also send the settings, the metrics and the final policy there.
    :param log_every_steps: Steps between two rows of metrics.csv.
    :param log_gradients: Also log the length of each layer's gradient, as grad_norm/LAYER.
    :param eval_every_steps: 0: never evaluate. None: a tenth of the run, and at least 5,000.
    :param eval_episodes: Episodes in each evaluation.
    :param eval_max_steps: An evaluation plays only as many of them as fit in this many steps.
    :param eval_opponent: For several agents. auto: random, if they compete.
    :param checkpoint_every_steps: 0: not by steps. None: 100,000, but at most every 10 seconds.
    :param checkpoint_every_seconds: None: not by the clock.
    :param keep_policy_every_steps: Keep a copy of the policy this often; 0 for never.
    :param grid: A list of values for each setting that varies.
    :param config: A TOML file of settings, which the keywords override.
    :param callbacks: Your own code, which is called during training.
    :param num_envs: Copies of the environment, stepped together.
    :param gamma: How much a reward one step later is worth.
    :param lr: The learning rate. For trpo: The critic's learning rate.
    :param batch_size: Transitions in one update. For trpo: Transitions in one update of the critic. The actor's has the whole rollout.
    :param optimizer: How gradients move the weights.
    :param optimizer_eps: Added to the optimiser's divisor.
    :param max_grad_norm: Longer gradients are shortened to this length.
    :param hidden: The widths of the hidden layers. For iqn: The widths of the hidden layers. The last follows the fraction's entry. For flash-sac: The actor's residual blocks, which all have one width. For ace: The first is the latent state, which all the networks share. For mrq: The hidden widths of each network. The last is the latent state's.
    :param activation: What follows each hidden layer. For a2c, ppo, trpo and others: auto: relu with images, or tanh. For mrq: What follows each hidden layer, but for the actor's, which have a ReLU.
    :param layer_norm: Normalise each hidden layer before its activation.
    :param vision: The convolutional network for images; auto picks one that fits.
    :param attention: The entities of a set attend to each other before they are pooled.
    :param entity_size: The width of each entity's layers. None: 64, or 32 with attention or links.
    :param entity_rounds: Rounds of attention, and of messages along a graph's links.
    :param encoder: Your own network before the hidden layers, built as encoder(shapes).
    :param memory: A recurrent cell, for tasks that one observation does not describe.
    :param memory_size: The width of the recurrent cell.
    :param sequence_steps: With memory: how far back gradients reach.
    :param remember_raw_obs: Memory and frame stacks keep the Obs that `act` was given, not a changed copy.
    :param frame_stack: The agent sees this many of the latest observations.
    :param normalize_obs: Standardise numbers by their running mean and deviation.
    :param clip_obs: Cut standardised numbers off at 10 deviations, instead of compressing what lies beyond.
    :param normalize_pixels: Standardise each pixel too, so that what moves stands out from a fixed background.
    :param normalize_reward: Divide rewards by the running deviation of their discounted sum.
    :param clip_reward: Learn from the sign of each reward. Reported returns stay raw.
    :param curiosity: Reward steps that a learned model predicts badly. Returns stay raw.
    :param curiosity_weight: The reward for one unit of the curiosity model's error.
    :param curiosity_lr: The curiosity model's learning rate.
    :param normalize_curiosity: Divide the curiosity model's error by its running deviation.
    :param risk_aversion: Maximise the mean of a step's reward, less this times its variance.
    :param risk_window: The latest steps that give risk_aversion its mean.
    :param rollout_steps: For q-learning, naive-q, nstep-dqn and others: Steps of each environment between two rounds of learning.
    :param epsilon: For q-learning, naive-q, dqn and others: The share of random actions. For option-critic: The share of options that are chosen at random.
    :param initial_q: For q-learning: What the table starts with. A high value makes every action get tried.
    :param dueling: For naive-q, dqn, c51 and others: Learn the observation's value and each action's advantage apart.
    :param target_every_steps: For dqn, c51, qr-dqn and others: Steps between two copies of the network into the target. For ddpg, td3, sac and others: Hard targets instead: steps between two whole copies.
    :param tau: For dqn, c51, qr-dqn and others: Soft targets instead: the share of the network mixed in after each update. For ddpg, sac, tqc and others: The share of each network mixed into its target after each update. For td3, mvpi, td3-bc: The share of each network mixed into its target after each update of the actor.
    :param replay_capacity: Observations kept. None: a million, or as many as fit in 2 GB.
    :param warmup_steps: Do not learn for this long.
    :param random_steps: Steps of random actions. None: warmup_steps.
    :param update_every_steps: Steps between two rounds of learning.
    :param update_every_episodes: Count episodes between two rounds, instead of steps.
    :param updates_per_round: Updates in each round. For droq: Updates of the critics in each round. The actor gets one.
    :param burn_in_steps: Steps that refresh the memory before each sequence.
    :param n_step: Sum this many rewards before bootstrapping. A schedule's values are rounded. For ace: Sum this many rewards before bootstrapping. The model takes them for one. For td3-bc, cql: More would value the logged actions that follow.
    :param priority_exponent: Prioritised replay: above 0, draw transitions by their error to this power.
    :param priority_offset: Added to each error of prioritised replay, so that all can be drawn. For mrq: Added to each error, which counts as at least 1.
    :param importance_exponent: Prioritised replay's beta.
    :param replay_newest: Each batch has this many of the newest transitions (combined replay).
    :param replay_episodes: Draw only from this many of the latest finished episodes.
    :param hindsight: Replay steps with a goal that their episode achieved later, or at its end.
    :param hindsight_share: The share of each batch whose goals hindsight relabels.
    :param check_hindsight: With hindsight: refuse a compute_reward that contradicts the real rewards.
    :param double: For dqn, c51, qr-dqn and others: Double Q-learning. None: on, unless munchausen is.
    :param noisy: For dqn, c51, qr-dqn and others: Explore by learned noise in the weights, instead of by epsilon.
    :param loss: For dqn, qr-dqn, iqn and others: The loss on the TD error. Huber's plays down rare disasters. For c51, rainbow: The only one.
    :param munchausen: For dqn, c51, qr-dqn and others: Add the action's log-probability to its reward, and entropy to the next value.
    :param munchausen_bonus: For dqn, c51, qr-dqn and others: The weight of Munchausen's log-probability in the reward.
    :param munchausen_temperature: For dqn, c51, qr-dqn and others: The temperature of Munchausen's softmax policy.
    :param mixer: For dqn, c51, qr-dqn and others: With several agents: learn the team's value, as a mix of theirs.
    :param atoms: For c51, rainbow, flash-sac: How many possible returns the distribution has.
    :param support: For c51, rainbow, flash-sac: The lowest and the highest atom, in scaled rewards.
    :param quantiles: For qr-dqn, quota, quota-continuous: How many quantiles are learned for each action. For iqn: Fractions drawn for the prediction, and as many for the target. For tqc: How many quantiles each critic learns.
    :param acting_quantiles: For iqn: Fractions over which an action's value is averaged.
    :param risk: For iqn: Act on this lowest share of returns (CVaR).
    :param epochs: For pqn, ppo, ppo-td and others: Passes over each rollout. For trpo: The critic's passes over each rollout. For dac: Passes over each rollout, for each level.
    :param q_lambda: For pqn: From one-step targets at 0 to whole returns at 1.
    :param options: For quota, quota-continuous: Windows of quantiles to choose among. For option-critic, dac: How many options are learned.
    :param option_ending: For quota, quota-continuous: The chance that an option ends at each step.
    :param option_epsilon: For quota, quota-continuous: The share of options that are chosen at random.
    :param noise: For a2c, ppo, trpo and others: Exploration noise: independent, or correlated in time. For ddpg, td3, quota-continuous and others: Fresh, or correlated in time.
    :param greedy_allows_for_clipping: For a2c, ppo, trpo and others: Act greedily by the mean of the clipped samples, not the Gaussian's.
    :param shared: For a2c, ppo, trpo and others: Actor and critic are two heads on one body.
    :param gae_lambda: For a2c, trpo, dac: GAE's lambda: from one-step errors at 0 to whole returns at 1. For ppo, ppo-td, ppo-fhtd and others: auto adapts it, from 0.67 to 0.98.
    :param return_lambda: For a2c, ppo, trpo and others: The lambda of the critic's target. None: as gae_lambda.
    :param entropy_weight: For a2c, ppo, trpo and others: The weight of the entropy bonus. For option-critic, dac: The weight of the entropy bonus within options.
    :param value_weight: For a2c, ppo, trpo and others: The weight of half the critic's squared error. For ace: The weight of the critic's loss beside the actors', in their shared layer.
    :param initial_log_std: For a2c, ppo, trpo and others: The Gaussian's log deviation at the start, with bounds at -1 and 1.
    :param critic_lr: For ppo, ppo-td, ppo-fhtd and others: Gives the critic an optimiser of its own. None: one for both networks. For ddpg, td3, quota-continuous and others: The critic's own learning rate. None: as lr.
    :param log_std_drop: For ppo, ppo-td, ppo-fhtd and others: Caps the log deviation at initial_log_std less this.
    :param saturation_weight: For ppo, ppo-td, ppo-fhtd and others: The penalty on a Gaussian's mean that lies far beyond its bounds. For ddpg, td3, quota-continuous and others: Keeps the actor off the flat ends of its tanh, where it would stick. For mrq: The penalty on the actor's squared outputs, with continuous actions.
    :param clip: For ppo, dac, ppo-td and others: How far from 1 the ratio of new to old probability is rewarded.
    :param clip_value: For ppo, ppo-td, ppo-fhtd and others: Clip the change of the critic's value by `clip` too.
    :param normalize_advantage: For ppo, ppo-td, ppo-fhtd and others: Over what advantages are standardised. For iql: Without it, advantage_weight is the paper's beta, per unit of reward.
    :param target_kl: For ppo, ppo-td, ppo-fhtd and others: The policy takes no step once it is 1.5 times this far from the old.
    :param kl_mode: For ppo, ppo-td, ppo-fhtd and others: At target_kl: stop both networks, or only the actor.
    :param max_kl: For trpo: The mean KL divergence from the old policy that a step may have.
    :param damping: For trpo: Added to the diagonal of the Fisher matrix.
    :param cg_steps: For trpo: Iterations of the conjugate gradients that find the step's direction.
    :param search_steps: For trpo: How many step lengths the line search tries.
    :param search_factor: For trpo: The line search's backtracking factor.
    :param switching_cost: For option-critic: What ending an option is charged; more makes options longer.
    :param base: For dac: What trains both levels.
    :param option_entropy_weight: For dac: The weight of the entropy bonus for the choice of option.
    :param noise_std: For ddpg, td3, quota-continuous and others: The exploration noise's deviation, with bounds at -1 and 1.
    :param actor_every_updates: For td3, mvpi, td3-bc: Updates of the critics for each of the actor and the targets. For crossq, flash-sac: Updates of the critics for each of the actor and the temperature.
    :param smoothing_std: For td3, mvpi, mrq and others: The noise on the target's action.
    :param smoothing_clip: For td3, mvpi, mrq and others: The largest size of the noise on the target's action.
    :param critic_hidden: For sac, tqc, crossq and others: The widths of the critics' hidden layers. None: as hidden. For flash-sac: The critics' residual blocks. None: as hidden.
    :param alpha: For sac, tqc, crossq and others: The temperature at the start: what a unit of entropy is worth.
    :param learn_alpha: For sac, tqc, crossq and others: Adjust the temperature to keep the entropy at its target.
    :param target_entropy: For sac, tqc, crossq and others: None: -1 for each continuous dimension, and see entropy_share. For flash-sac: None: that of a Gaussian with a deviation of 0.15.
    :param entropy_share: For sac, tqc, crossq and others: Discrete target entropy, as a share of its most.
    :param critics: For tqc: How many critics there are.
    :param dropped_quantiles: For tqc: How many of the highest pooled quantiles the target leaves out.
    :param adam_beta1: For crossq: The decay of Adam's mean gradient.
    :param renorm_after_batches: For crossq: Batches of plain batch normalisation, before renormalisation.
    :param dropout: For droq: The share of the critics' hidden units that a pass drops.
    :param critic_layer_norm: For droq: As layer_norm, for the critics alone.
    :param longest_noise_steps: For flash-sac: The most steps for which exploration repeats its noise.
    :param members: For sunrise: How many learners there are, each with an actor, two critics and a temperature.
    :param mask_probability: For sunrise: The chance that a member learns from a transition. One always does.
    :param backup_temperature: For sunrise: How steeply a target's weight falls as the critics disagree.
    :param disagreement: For sunrise: Which next actions critics compare at.
    :param exploration: For sunrise: The most promising proposal, or one member for each episode.
    :param optimism: For sunrise: What ucb adds to a proposal's mean value, in deviations.
    :param evaluation: For sunrise: The mean action, or a sample from a random member each step.
    :param member: For sunrise: Only this one acts. They count from 0.
    :param actors: For ace: How many actors propose an action.
    :param depth: For ace: Steps of the model before a value is taken; 0 is Ensemble-DDPG.
    :param train_actors: For ace: On each sample; "chosen" is ACE-Alt.
    :param train_model: For ace: "latent" predicts it, and searches only to act: TM-ACE.
    :param residual_weight: For bi-res-ddpg: The weight of the backward loss: 0 is DDPG, 1 the residual gradient.
    :param residual_form: For bi-res-ddpg: The ablations have one error: the networks that value s', and then s.
    :param model_lr: For mrq: The model's learning rate.
    :param weight_decay: For mrq: Each step shrinks the weights by this share of its rate.
    :param critic_grad_norm: For mrq: The critics' gradients are shortened to this length.
    :param target_every_updates: For mrq: Updates between two copies of all networks into their targets.
    :param model_updates: For mrq: Updates of the model after each copy into the targets.
    :param model_steps: For mrq: How far the model is rolled out in its loss.
    :param reward_weight: For mrq: The weight of the predicted reward in the model's loss.
    :param ending_weight: For mrq: The weight of the predicted termination in the model's loss.
    :param logit_weight: For mrq: The penalty on the actor's squared logits, if all actions are discrete.
    :param shift_pixels: For mrq: A batch's images, if at least 36 wide, are moved at random by up to this.
    :param rho_clip: For off-pac, emphatic-ac, geoff-pac and others: The largest importance ratio in the actor's step.
    :param value_rho_clip: For off-pac, emphatic-ac, geoff-pac and others: The largest importance ratio in the critic's step.
    :param emphasis_lambda: For emphatic-ac, geoff-pac: From Off-PAC's weights at 0 to the whole trace at 1.
    :param trace_rho_clip: For emphatic-ac, geoff-pac: The largest importance ratio within traces.
    :param gamma_hat: For geoff-pac: From the behaviour's states at 0 to the policy's near 1.
    :param shift_lambda: For geoff-pac: How far back the ratio's own gradient is traced.
    :param ratio_clip: For geoff-pac: The largest ratio of states in the actor's step.
    :param normalization_weight: For geoff-pac: The weight of the loss that holds the state ratio's mean at 1.
    :param center_values: For geoff-pac: The ratio's gradient is weighted by values less their running mean.
    :param extra_transitions: For ppo-td: Further actions tried in copies of the simulator.
    :param advantage_gamma: For ppo-td: The discount within advantages. None: as gamma.
    :param horizon: For ppo-fhtd: The value in advantages counts the rewards of this many steps.
    :param horizons: For ppo-fhtd: The critic learns every horizon up to this one. None: as horizon.
    :param least_std: For bc: The smallest deviation of the cloned continuous actions. For iql: The smallest deviation of continuous actions. Without an environment: 0.05.
    :param held_out_share: For bc: The share of episodes kept for validation.
    :param best_share: For bc: Clone only this share, the best by return.
    :param expectile: For iql: From the logged actions' mean value at 0.5 to their best.
    :param advantage_weight: For iql: How much more a better action is cloned. 0 is plain cloning.
    :param degrees_of_freedom: For iql: Fit actions with a Student's t of this many. None: a Gaussian.
    :param q_weight: For td3-bc: The paper's alpha: what value counts for beside cloning. 0 is plain cloning.
    :param penalty_weight: For cql: The paper's alpha, in a batch's units of reward. 0 is DQN.
    """

@overload
def compare(
    algorithms: _Own | Sequence[_Own] | Mapping[str, _Own | Mapping[str, Any]],
    envs: Any = None,
    *,
    against: str | Iterable[str] | None = ...,
    score: str | None = ...,
    out: str | PathLike[str] | None = ...,
    jobs: int | None = ...,
    vectorize: bool = ...,
    scheduler: Any = ...,
    index: int | None = ...,
    dry_run: Literal[False] = ...,
    progress: bool = ...,
    seeds: int | Iterable[int] = ...,
    best: bool = ...,
    score_episodes: int = ...,
    score_seed: int = ...,
    score_sampled: bool = ...,
    restart: bool = ...,
    steps: int | float | str = ...,
    stop_at_return: float | None = ...,
    preset: str | None = ...,
    init_from: str | PathLike[str] | None = ...,
    changed_sensors: Iterable[str | int] | str | int = ...,
    allow_code_change: bool = ...,
    env_kwargs: Mapping[str, Any] = ...,
    wrappers: Iterable[Callable[..., Any] | str] | Callable[..., Any] | str = ...,
    eval_env: Any = ...,
    eval_env_kwargs: Mapping[str, Any] = ...,
    env_workers: Literal['auto'] | int = ...,
    masks: bool | str = ...,
    critic_only: Iterable[str] | str = ...,
    drop_keys: Iterable[str] | str = ...,
    layouts: Mapping[str, str] = ...,
    capacity: int | float | str | Mapping[str, int | float | str] | None = ...,
    points_to: str | None = ...,
    mission: bool = ...,
    info_keys: Iterable[str] | str = ...,
    log_info: Iterable[str] | str = ...,
    seed_globals: bool = ...,
    allow_normalizing_wrappers: bool = ...,
    data: Any = ...,
    columns: Mapping[str, Any] = ...,
    updates: int | float | str | None = ...,
    data_share: float = ...,
    teacher: Any = ...,
    teacher_share: float | str | Schedule = ...,
    cloning_updates: int | float | str | None = ...,
    critic_warmup_share: float = ...,
    imitation_weight: float | str | Schedule = ...,
    imitation_noise: float = ...,
    groups: Mapping[str, Any] = ...,
    share_policy: bool = ...,
    identity: bool = ...,
    team_reward: bool = ...,
    discount_per: Literal['step', 'decision'] = ...,
    cost_limit: float | Mapping[str, float] | None = ...,
    reward_weights: Iterable[float] | float = ...,
    reward_shaping: Callable[..., Any] | str | None = ...,
    compute_reward: Callable[..., Any] | str | None = ...,
    late_reward: Callable[..., Any] | str | None = ...,
    reward_workers: int | None = ...,
    pending_episodes: int = ...,
    device: str = ...,
    threads: int | None = ...,
    compile: Literal['auto', 'on', 'off'] | bool = ...,
    precision: Literal['float32', 'bfloat16'] = ...,
    asynchronous: bool = ...,
    track: Literal['wandb', 'mlflow'] | None = ...,
    log_every_steps: int | float | str = ...,
    log_gradients: bool = ...,
    eval_every_steps: int | float | str | None = ...,
    eval_episodes: int = ...,
    eval_max_steps: int | float | str | None = ...,
    eval_opponent: Literal['auto', 'self', 'random'] = ...,
    checkpoint_every_steps: int | float | str | None = ...,
    checkpoint_every_seconds: float | None = ...,
    keep_policy_every_steps: int | float | str = ...,
    grid: Mapping[str, Any] | None = ...,
    config: str | Path | None = ...,
    callbacks: Iterable[Callback] | None = ...,
    **settings: Any,
) -> Study:
    """Trains each algorithm on each environment with several seeds, and scores the policies on the same episodes.

    `algorithms` lists names, agent classes and baselines, which are "random" or any callable from an observation to
    an action. `envs` is one environment or a list, in which an inner list is a curriculum. Either may be a dict from
    labels to those, or to dicts with settings of their own: `{"Double": {"algorithm": "dqn", "double": True}}`.

    The keywords are those of `train`, with `seeds`, `grid={"lr": [1e-3, 3e-4]}`, `jobs`, `scheduler` and the rest that
    `canter study --help` lists. `against="ppo"` tests the other methods only against that one, and `score` judges by
    the "area" under the learning curve or by a logged number. The same call with the same `out` skips what is
    finished and resumes the rest.

    `grid={"env_kwargs.size": [4, 8]}` varies one argument of an environment. Each run gets its own copies of any
    `callbacks`, and each seed its own copy of a baseline. With `dry_run`, nothing is returned.

    :param against: Test the other methods against this one or these, and no other pair.
    :param score: Judge by return, area, a logged COLUMN or area:COLUMN. A leading - prefers low values.
    :param out: The study's folder; what is there is continued.
    :param jobs: Runs at once. None: all that the cores or the GPUs hold.
    :param vectorize: Train runs that differ only in seed or schedules side by side, in one process.
    :param scheduler: The address of a Dask scheduler to run on.
    :param index: Only the run with this number, for job arrays.
    :param dry_run: Check the runs and list them with their numbers, but start none.
    :param progress: Show the study's progress.
    :param seeds: How many seeds, from 0; or a list of them.
    :param best: Score each run's best-evaluated policy, in place of its final one.
    :param score_episodes: Episodes on which each run is scored.
    :param score_seed: Chooses those episodes, which are the same for all runs.
    :param score_sampled: In those episodes a trained policy draws its actions, as in training.
    :param restart: Move the earlier runs aside, and start again.
    :param steps: The budget: calls of an environment's step, summed over the copies.
    :param stop_at_return: The run is finished once an evaluation's mean return is at least this.
    :param preset: Tuned settings to start from: auto (the environment's, if any), none, or a name.
    :param init_from: A run's folder or a policy file, whose weights a new run starts from.
    :param changed_sensors: Inputs added or removed since init_from; old=new renames one.
    :param allow_code_change: Continue the run although your code was edited.
    :param env_kwargs: Arguments for building the environment.
    :param wrappers: Applied in order, to the evaluation environment too.
    :param eval_env: Another environment to evaluate on, such as held-out data.
    :param eval_env_kwargs: eval_env's arguments, or changes to env_kwargs.
    :param env_workers: Processes that step the environments; 0 for none. auto: if safe and quicker.
    :param masks: Obey an action mask if there is one. Text names the method or key that gives it.
    :param critic_only: Observation keys that only the critic sees, so that the policy needs none.
    :param drop_keys: Observation keys to ignore.
    :param layouts: By key: channels_first, channels_last, vector or set.
    :param capacity: The most entities in a Sequence or a Graph: one number, or one for each by name.
    :param points_to: A set in the observation. The action is then the choice of one of its entities.
    :param mission: Read the mission of a MiniGrid or BabyAI id, where that varies.
    :param info_keys: Entries of info that the agent gets as batch.info.
    :param log_info: Entries of info to log when an episode ends.
    :param seed_globals: Give each environment seeded states of its own for random, np.random and torch.
    :param allow_normalizing_wrappers: Train through Gymnasium's, although no policy has their statistics.
    :param data: Logged steps: a file, a table, a Minari dataset, a run's folder or a canter.Dataset.
    :param columns: The data's own name for each role: obs, action, reward...
    :param updates: Without an environment: the budget, in place of steps. None: 30,000.
    :param data_share: With an environment: the share of each replayed batch that is data. 0 ignores them.
    :param teacher: A rule, a policy or a run's folder that the agent imitates, and then improves on.
    :param teacher_share: The teacher's share of the steps.
    :param cloning_updates: Behaviour cloning at the start. None: steps / 4, and at most 5,000.
    :param critic_warmup_share: After cloning, only the critic learns for this share of the run.
    :param imitation_weight: The strength of imitation after cloning.
    :param imitation_noise: The cloned policy's exploration noise, for actions scaled to -1 and 1.
    :param groups: Each group's agents, or patterns, share a policy.
    :param share_policy: Agents outside `groups` share a policy if their spaces are equal.
    :param identity: Tell a shared policy which agent it acts for.
    :param team_reward: Every agent learns from the sum of all agents' rewards.
    :param discount_per: Apply gamma at each step, or at each of an agent's turns.
    :param cost_limit: A limit on an episode's mean total of info["cost"]; or several, by key of info.
    :param reward_weights: For a reward that is a vector: what each part is worth.
    :param reward_shaping: Your function from a batch of steps to the rewards that the agent learns from.
    :param compute_reward: With hindsight: takes the place of the environment's method of that name.
    :param late_reward: Your function that scores a finished episode. For agents with a replay.
    :param reward_workers: Processes that run late_reward. None: one a core.
    :param pending_episodes: An episode's late reward is taken when this many more have ended.
    :param device: cpu, cuda, cuda:N, or auto: a GPU if there is one and the updates are large.
    :param threads: None: chosen by the size of an update.
    :param compile: auto compiles unless the run is too short to repay it.
    :param precision: bfloat16 speeds up large matrix products in updates.
    :param asynchronous: Learn in a second thread while the environments step, on slightly older weights.
    :param track: Also send the settings, the metrics and the final policy there.
    :param log_every_steps: Steps between two rows of metrics.csv.
    :param log_gradients: Also log the length of each layer's gradient, as grad_norm/LAYER.
    :param eval_every_steps: 0: never evaluate. None: a tenth of the run, and at least 5,000.
    :param eval_episodes: Episodes in each evaluation.
    :param eval_max_steps: An evaluation plays only as many of them as fit in this many steps.
    :param eval_opponent: For several agents. auto: random, if they compete.
    :param checkpoint_every_steps: 0: not by steps. None: 100,000, but at most every 10 seconds.
    :param checkpoint_every_seconds: None: not by the clock.
    :param keep_policy_every_steps: Keep a copy of the policy this often; 0 for never.
    :param grid: A list of values for each setting that varies.
    :param config: A TOML file of settings, which the keywords override.
    :param callbacks: Your own code, which is called during training.
    """

@overload
def compare(algorithms: object, envs: Any = None, *, dry_run: Literal[True], **settings: Any) -> None: ...

class Learner(learner.Learner):
    """Learns from one stream of steps that you take: call `act`, take the step, and call `observe`.

    It takes the settings of `train`, and keeps and continues a run's folder in the same way. Use it in a `with`
    block, or call `close`. If your steps have action masks outside the observation, say `masks=True`.
    It leaves signals to your program, but holds a first Ctrl-C back until `act` or `observe` returns, so that leaving
    the block can save.
    """

    @overload
    def __init__(
        self,
        algorithm: Literal['q-learning', 'naive-q', 'dqn', 'c51', 'qr-dqn', 'iqn', 'rainbow', 'nstep-dqn', 'pqn', 'quota', 'a2c', 'ppo', 'trpo', 'option-critic', 'dac', 'ddpg', 'td3', 'sac', 'tqc', 'crossq', 'droq', 'flash-sac', 'sunrise', 'quota-continuous', 'ace', 'bi-res-ddpg', 'mvpi', 'mrq', 'off-pac', 'emphatic-ac', 'geoff-pac', 'cof-pac', 'ppo-td', 'ppo-fhtd', 'dis-ppo', 'aux-ppo', 'bc', 'iql', 'td3-bc', 'cql'] | str,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        steps: int | float | str = ...,
        stop_at_return: float | None = ...,
        stop_after_seconds: float | None = ...,
        seed: int = ...,
        out: str | PathLike[str] | None = ...,
        preset: str | None = ...,
        init_from: str | PathLike[str] | None = ...,
        changed_sensors: Iterable[str | int] | str | int = ...,
        restart: bool = ...,
        allow_code_change: bool = ...,
        env_kwargs: Mapping[str, Any] = ...,
        wrappers: Iterable[Callable[..., Any] | str] | Callable[..., Any] | str = ...,
        eval_env: Any = ...,
        eval_env_kwargs: Mapping[str, Any] = ...,
        env_workers: Literal['auto'] | int = ...,
        masks: bool | str = ...,
        critic_only: Iterable[str] | str = ...,
        drop_keys: Iterable[str] | str = ...,
        layouts: Mapping[str, str] = ...,
        capacity: int | float | str | Mapping[str, int | float | str] | None = ...,
        points_to: str | None = ...,
        mission: bool = ...,
        info_keys: Iterable[str] | str = ...,
        log_info: Iterable[str] | str = ...,
        seed_globals: bool = ...,
        allow_normalizing_wrappers: bool = ...,
        data: Any = ...,
        columns: Mapping[str, Any] = ...,
        updates: int | float | str | None = ...,
        data_share: float = ...,
        teacher: Any = ...,
        teacher_share: float | str | Schedule = ...,
        cloning_updates: int | float | str | None = ...,
        critic_warmup_share: float = ...,
        imitation_weight: float | str | Schedule = ...,
        imitation_noise: float = ...,
        groups: Mapping[str, Any] = ...,
        share_policy: bool = ...,
        identity: bool = ...,
        team_reward: bool = ...,
        discount_per: Literal['step', 'decision'] = ...,
        cost_limit: float | Mapping[str, float] | None = ...,
        reward_weights: Iterable[float] | float = ...,
        reward_shaping: Callable[..., Any] | str | None = ...,
        compute_reward: Callable[..., Any] | str | None = ...,
        late_reward: Callable[..., Any] | str | None = ...,
        reward_workers: int | None = ...,
        pending_episodes: int = ...,
        device: str = ...,
        threads: int | None = ...,
        compile: Literal['auto', 'on', 'off'] | bool = ...,
        precision: Literal['float32', 'bfloat16'] = ...,
        asynchronous: bool = ...,
        progress: bool = ...,
        track: Literal['wandb', 'mlflow'] | None = ...,
        log_every_steps: int | float | str = ...,
        log_gradients: bool = ...,
        eval_every_steps: int | float | str | None = ...,
        eval_episodes: int = ...,
        eval_max_steps: int | float | str | None = ...,
        eval_opponent: Literal['auto', 'self', 'random'] = ...,
        checkpoint_every_steps: int | float | str | None = ...,
        checkpoint_every_seconds: float | None = ...,
        keep_policy_every_steps: int | float | str = ...,
        config: str | Path | None = ...,
        callbacks: Iterable[Callback] | None = ...,
        num_envs: int = ...,
        gamma: float = ...,
        lr: float | str | Schedule = ...,
        batch_size: int = ...,
        optimizer: Literal['adam', 'radam', 'rmsprop', 'centered-rmsprop', 'sgd'] = ...,
        optimizer_eps: float = ...,
        max_grad_norm: float | None = ...,
        hidden: Iterable[int] | int = ...,
        activation: Literal['relu', 'tanh', 'elu', 'gelu', 'silu', 'leaky_relu', 'auto'] = ...,
        layer_norm: bool = ...,
        vision: Literal['auto', 'nature', 'fine', 'small', 'strided', 'gamma', 'hadamax', 'impala'] = ...,
        attention: bool = ...,
        entity_size: int | None = ...,
        entity_rounds: int = ...,
        encoder: Callable[..., Any] | str | None = ...,
        memory: Literal['gru', 'lstm'] | None = ...,
        memory_size: int = ...,
        sequence_steps: int | float | str = ...,
        remember_raw_obs: bool = ...,
        frame_stack: int = ...,
        normalize_obs: bool = ...,
        clip_obs: bool = ...,
        normalize_pixels: bool = ...,
        normalize_reward: bool = ...,
        clip_reward: bool = ...,
        curiosity: Literal['icm', 'inverse', 'rnd'] | None = ...,
        curiosity_weight: float = ...,
        curiosity_lr: float = ...,
        normalize_curiosity: bool = ...,
        risk_aversion: float = ...,
        risk_window: int | float | str = ...,
        rollout_steps: int | float | str = ...,
        epsilon: float | str | Schedule = ...,
        initial_q: float = ...,
        dueling: bool = ...,
        target_every_steps: int | float | str | None = ...,
        tau: float | None = ...,
        replay_capacity: int | float | str | None = ...,
        warmup_steps: int | float | str = ...,
        random_steps: Literal['all'] | int | float | str | None = ...,
        update_every_steps: int | float | str = ...,
        update_every_episodes: int | None = ...,
        updates_per_round: int | float | str = ...,
        burn_in_steps: int | float | str = ...,
        n_step: int | float | str | Schedule = ...,
        priority_exponent: float = ...,
        priority_offset: float = ...,
        importance_exponent: float | str | Schedule = ...,
        replay_newest: int = ...,
        replay_episodes: int | None = ...,
        hindsight: Literal['future', 'final'] | None = ...,
        hindsight_share: float = ...,
        check_hindsight: bool = ...,
        double: bool | None = ...,
        noisy: bool = ...,
        loss: Literal['huber', 'squared', 'cross-entropy', 'absolute'] = ...,
        munchausen: bool = ...,
        munchausen_bonus: float = ...,
        munchausen_temperature: float = ...,
        mixer: Literal['vdn', 'qmix'] | None = ...,
        atoms: int = ...,
        support: Iterable[float] | float = ...,
        quantiles: int = ...,
        acting_quantiles: int = ...,
        risk: float = ...,
        epochs: int = ...,
        q_lambda: float = ...,
        options: int = ...,
        option_ending: float = ...,
        option_epsilon: float | str | Schedule = ...,
        noise: Literal['gaussian', 'pink', 'ou'] = ...,
        greedy_allows_for_clipping: bool = ...,
        shared: bool = ...,
        gae_lambda: Literal['auto'] | float = ...,
        return_lambda: float | None = ...,
        entropy_weight: float | str | Schedule = ...,
        value_weight: float = ...,
        initial_log_std: float = ...,
        critic_lr: float | str | Schedule | None = ...,
        log_std_drop: float | str | Schedule | None = ...,
        saturation_weight: float = ...,
        clip: float | str | Schedule = ...,
        clip_value: bool = ...,
        normalize_advantage: Literal['batch', 'rollout', 'off'] | bool = ...,
        target_kl: float | None = ...,
        kl_mode: Literal['stop', 'skip-actor'] = ...,
        max_kl: float | str | Schedule = ...,
        damping: float = ...,
        cg_steps: int | float | str = ...,
        search_steps: int | float | str = ...,
        search_factor: float = ...,
        switching_cost: float = ...,
        base: Literal['ppo', 'a2c'] = ...,
        option_entropy_weight: float | str | Schedule = ...,
        noise_std: float | str | Schedule = ...,
        actor_every_updates: int | float | str = ...,
        smoothing_std: float = ...,
        smoothing_clip: float = ...,
        critic_hidden: Iterable[int] | int | None = ...,
        alpha: float = ...,
        learn_alpha: bool = ...,
        target_entropy: float | None = ...,
        entropy_share: float = ...,
        critics: int = ...,
        dropped_quantiles: int = ...,
        adam_beta1: float = ...,
        renorm_after_batches: int = ...,
        dropout: float = ...,
        critic_layer_norm: bool = ...,
        longest_noise_steps: int | float | str = ...,
        members: int = ...,
        mask_probability: float = ...,
        backup_temperature: float = ...,
        disagreement: Literal['own-action', 'each-action'] = ...,
        exploration: Literal['ucb', 'random'] = ...,
        optimism: float = ...,
        evaluation: Literal['mean', 'random'] = ...,
        member: int | None = ...,
        actors: int = ...,
        depth: int = ...,
        train_actors: Literal['all', 'chosen'] = ...,
        train_model: Literal['value', 'latent'] = ...,
        residual_weight: float = ...,
        residual_form: Literal['bidirectional', 'online-online', 'target-online', 'online-target', 'target-target'] = ...,
        model_lr: float | str | Schedule = ...,
        weight_decay: float = ...,
        critic_grad_norm: float = ...,
        target_every_updates: int | float | str = ...,
        model_updates: int | float | str = ...,
        model_steps: int | float | str = ...,
        reward_weight: float = ...,
        ending_weight: float = ...,
        logit_weight: float = ...,
        shift_pixels: int = ...,
        rho_clip: float | None = ...,
        value_rho_clip: float | None = ...,
        emphasis_lambda: float = ...,
        trace_rho_clip: float | None = ...,
        gamma_hat: float = ...,
        shift_lambda: float = ...,
        ratio_clip: float | None = ...,
        normalization_weight: float = ...,
        center_values: bool = ...,
        extra_transitions: int = ...,
        advantage_gamma: float | None = ...,
        horizon: int = ...,
        horizons: int | None = ...,
        least_std: float = ...,
        held_out_share: float = ...,
        best_share: float = ...,
        expectile: float = ...,
        advantage_weight: float = ...,
        degrees_of_freedom: float | None = ...,
        q_weight: float = ...,
        penalty_weight: float = ...,
        **unknown: NoSuchSetting,
    ) -> None:
        """Learns from one stream of steps that you take: call `act`, take the step, and call `observe`.

        It takes the settings of `train`, and keeps and continues a run's folder in the same way. Use it in a `with`
        block, or call `close`. If your steps have action masks outside the observation, say `masks=True`.
        It leaves signals to your program, but holds a first Ctrl-C back until `act` or `observe` returns, so that leaving
        the block can save.

        :param steps: The budget: calls of an environment's step, summed over the copies.
        :param stop_at_return: The run is finished once an evaluation's mean return is at least this.
        :param stop_after_seconds: Save and stop after training this long. The same command goes on.
        :param seed: Every random stream of the run derives from it.
        :param out: The run's folder; an existing run there is continued. None: a new one under runs/.
        :param preset: Tuned settings to start from: auto (the environment's, if any), none, or a name.
        :param init_from: A run's folder or a policy file, whose weights a new run starts from.
        :param changed_sensors: Inputs added or removed since init_from; old=new renames one.
        :param restart: Move the run in `out` aside, and start again.
        :param allow_code_change: Continue the run although your code was edited.
        :param env_kwargs: Arguments for building the environment.
        :param wrappers: Applied in order, to the evaluation environment too.
        :param eval_env: Another environment to evaluate on, such as held-out data.
        :param eval_env_kwargs: eval_env's arguments, or changes to env_kwargs.
        :param env_workers: Processes that step the environments; 0 for none. auto: if safe and quicker.
        :param masks: Obey an action mask if there is one. Text names the method or key that gives it.
        :param critic_only: Observation keys that only the critic sees, so that the policy needs none.
        :param drop_keys: Observation keys to ignore.
        :param layouts: By key: channels_first, channels_last, vector or set.
        :param capacity: The most entities in a Sequence or a Graph: one number, or one for each by name.
        :param points_to: A set in the observation. The action is then the choice of one of its entities.
        :param mission: Read the mission of a MiniGrid or BabyAI id, where that varies.
        :param info_keys: Entries of info that the agent gets as batch.info.
        :param log_info: Entries of info to log when an episode ends.
        :param seed_globals: Give each environment seeded states of its own for random, np.random and torch.
        :param allow_normalizing_wrappers: Train through Gymnasium's, although no policy has their statistics.
        :param data: Logged steps: a file, a table, a Minari dataset, a run's folder or a canter.Dataset.
        :param columns: The data's own name for each role: obs, action, reward...
        :param updates: Without an environment: the budget, in place of steps. None: 30,000.
        :param data_share: With an environment: the share of each replayed batch that is data. 0 ignores them.
        :param teacher: A rule, a policy or a run's folder that the agent imitates, and then improves on.
        :param teacher_share: The teacher's share of the steps.
        :param cloning_updates: Behaviour cloning at the start. None: steps / 4, and at most 5,000.
        :param critic_warmup_share: After cloning, only the critic learns for this share of the run.
        :param imitation_weight: The strength of imitation after cloning.
        :param imitation_noise: The cloned policy's exploration noise, for actions scaled to -1 and 1.
        :param groups: Each group's agents, or patterns, share a policy.
        :param share_policy: Agents outside `groups` share a policy if their spaces are equal.
        :param identity: Tell a shared policy which agent it acts for.
        :param team_reward: Every agent learns from the sum of all agents' rewards.
        :param discount_per: Apply gamma at each step, or at each of an agent's turns.
        :param cost_limit: A limit on an episode's mean total of info["cost"]; or several, by key of info.
        :param reward_weights: For a reward that is a vector: what each part is worth.
        :param reward_shaping: Your function from a batch of steps to the rewards that the agent learns from.
        :param compute_reward: With hindsight: takes the place of the environment's method of that name.
        :param late_reward: Your function that scores a finished episode. For agents with a replay.
        :param reward_workers: Processes that run late_reward. None: one a core.
        :param pending_episodes: An episode's late reward is taken when this many more have ended.
        :param device: cpu, cuda, cuda:N, or auto: a GPU if there is one and the updates are large.
        :param threads: None: chosen by the size of an update.
        :param compile: auto compiles unless the run is too short to repay it.
        :param precision: bfloat16 speeds up large matrix products in updates.
        :param asynchronous: Learn in a second thread while the environments step, on slightly older weights.
        :param progress: Show progress and a summary.
        :param track: Also send the settings, the metrics and the final policy there.
        :param log_every_steps: Steps between two rows of metrics.csv.
        :param log_gradients: Also log the length of each layer's gradient, as grad_norm/LAYER.
        :param eval_every_steps: 0: never evaluate. None: a tenth of the run, and at least 5,000.
        :param eval_episodes: Episodes in each evaluation.
        :param eval_max_steps: An evaluation plays only as many of them as fit in this many steps.
        :param eval_opponent: For several agents. auto: random, if they compete.
        :param checkpoint_every_steps: 0: not by steps. None: 100,000, but at most every 10 seconds.
        :param checkpoint_every_seconds: None: not by the clock.
        :param keep_policy_every_steps: Keep a copy of the policy this often; 0 for never.
        :param config: A TOML file of settings, which the keywords override.
        :param callbacks: Your own code, which is called during training.
        :param num_envs: Copies of the environment, stepped together.
        :param gamma: How much a reward one step later is worth.
        :param lr: The learning rate. For trpo: The critic's learning rate.
        :param batch_size: Transitions in one update. For trpo: Transitions in one update of the critic. The actor's has the whole rollout.
        :param optimizer: How gradients move the weights.
        :param optimizer_eps: Added to the optimiser's divisor.
        :param max_grad_norm: Longer gradients are shortened to this length.
        :param hidden: The widths of the hidden layers. For iqn: The widths of the hidden layers. The last follows the fraction's entry. For flash-sac: The actor's residual blocks, which all have one width. For ace: The first is the latent state, which all the networks share. For mrq: The hidden widths of each network. The last is the latent state's.
        :param activation: What follows each hidden layer. For a2c, ppo, trpo and others: auto: relu with images, or tanh. For mrq: What follows each hidden layer, but for the actor's, which have a ReLU.
        :param layer_norm: Normalise each hidden layer before its activation.
        :param vision: The convolutional network for images; auto picks one that fits.
        :param attention: The entities of a set attend to each other before they are pooled.
        :param entity_size: The width of each entity's layers. None: 64, or 32 with attention or links.
        :param entity_rounds: Rounds of attention, and of messages along a graph's links.
        :param encoder: Your own network before the hidden layers, built as encoder(shapes).
        :param memory: A recurrent cell, for tasks that one observation does not describe.
        :param memory_size: The width of the recurrent cell.
        :param sequence_steps: With memory: how far back gradients reach.
        :param remember_raw_obs: Memory and frame stacks keep the Obs that `act` was given, not a changed copy.
        :param frame_stack: The agent sees this many of the latest observations.
        :param normalize_obs: Standardise numbers by their running mean and deviation.
        :param clip_obs: Cut standardised numbers off at 10 deviations, instead of compressing what lies beyond.
        :param normalize_pixels: Standardise each pixel too, so that what moves stands out from a fixed background.
        :param normalize_reward: Divide rewards by the running deviation of their discounted sum.
        :param clip_reward: Learn from the sign of each reward. Reported returns stay raw.
        :param curiosity: Reward steps that a learned model predicts badly. Returns stay raw.
        :param curiosity_weight: The reward for one unit of the curiosity model's error.
        :param curiosity_lr: The curiosity model's learning rate.
        :param normalize_curiosity: Divide the curiosity model's error by its running deviation.
        :param risk_aversion: Maximise the mean of a step's reward, less this times its variance.
        :param risk_window: The latest steps that give risk_aversion its mean.
        :param rollout_steps: For q-learning, naive-q, nstep-dqn and others: Steps of each environment between two rounds of learning.
        :param epsilon: For q-learning, naive-q, dqn and others: The share of random actions. For option-critic: The share of options that are chosen at random.
        :param initial_q: For q-learning: What the table starts with. A high value makes every action get tried.
        :param dueling: For naive-q, dqn, c51 and others: Learn the observation's value and each action's advantage apart.
        :param target_every_steps: For dqn, c51, qr-dqn and others: Steps between two copies of the network into the target. For ddpg, td3, sac and others: Hard targets instead: steps between two whole copies.
        :param tau: For dqn, c51, qr-dqn and others: Soft targets instead: the share of the network mixed in after each update. For ddpg, sac, tqc and others: The share of each network mixed into its target after each update. For td3, mvpi, td3-bc: The share of each network mixed into its target after each update of the actor.
        :param replay_capacity: Observations kept. None: a million, or as many as fit in 2 GB.
        :param warmup_steps: Do not learn for this long.
        :param random_steps: Steps of random actions. None: warmup_steps.
        :param update_every_steps: Steps between two rounds of learning.
        :param update_every_episodes: Count episodes between two rounds, instead of steps.
        :param updates_per_round: Updates in each round. For droq: Updates of the critics in each round. The actor gets one.
        :param burn_in_steps: Steps that refresh the memory before each sequence.
        :param n_step: Sum this many rewards before bootstrapping. A schedule's values are rounded. For ace: Sum this many rewards before bootstrapping. The model takes them for one. For td3-bc, cql: More would value the logged actions that follow.
        :param priority_exponent: Prioritised replay: above 0, draw transitions by their error to this power.
        :param priority_offset: Added to each error of prioritised replay, so that all can be drawn. For mrq: Added to each error, which counts as at least 1.
        :param importance_exponent: Prioritised replay's beta.
        :param replay_newest: Each batch has this many of the newest transitions (combined replay).
        :param replay_episodes: Draw only from this many of the latest finished episodes.
        :param hindsight: Replay steps with a goal that their episode achieved later, or at its end.
        :param hindsight_share: The share of each batch whose goals hindsight relabels.
        :param check_hindsight: With hindsight: refuse a compute_reward that contradicts the real rewards.
        :param double: For dqn, c51, qr-dqn and others: Double Q-learning. None: on, unless munchausen is.
        :param noisy: For dqn, c51, qr-dqn and others: Explore by learned noise in the weights, instead of by epsilon.
        :param loss: For dqn, qr-dqn, iqn and others: The loss on the TD error. Huber's plays down rare disasters. For c51, rainbow: The only one.
        :param munchausen: For dqn, c51, qr-dqn and others: Add the action's log-probability to its reward, and entropy to the next value.
        :param munchausen_bonus: For dqn, c51, qr-dqn and others: The weight of Munchausen's log-probability in the reward.
        :param munchausen_temperature: For dqn, c51, qr-dqn and others: The temperature of Munchausen's softmax policy.
        :param mixer: For dqn, c51, qr-dqn and others: With several agents: learn the team's value, as a mix of theirs.
        :param atoms: For c51, rainbow, flash-sac: How many possible returns the distribution has.
        :param support: For c51, rainbow, flash-sac: The lowest and the highest atom, in scaled rewards.
        :param quantiles: For qr-dqn, quota, quota-continuous: How many quantiles are learned for each action. For iqn: Fractions drawn for the prediction, and as many for the target. For tqc: How many quantiles each critic learns.
        :param acting_quantiles: For iqn: Fractions over which an action's value is averaged.
        :param risk: For iqn: Act on this lowest share of returns (CVaR).
        :param epochs: For pqn, ppo, ppo-td and others: Passes over each rollout. For trpo: The critic's passes over each rollout. For dac: Passes over each rollout, for each level.
        :param q_lambda: For pqn: From one-step targets at 0 to whole returns at 1.
        :param options: For quota, quota-continuous: Windows of quantiles to choose among. For option-critic, dac: How many options are learned.
        :param option_ending: For quota, quota-continuous: The chance that an option ends at each step.
        :param option_epsilon: For quota, quota-continuous: The share of options that are chosen at random.
        :param noise: For a2c, ppo, trpo and others: Exploration noise: independent, or correlated in time. For ddpg, td3, quota-continuous and others: Fresh, or correlated in time.
        :param greedy_allows_for_clipping: For a2c, ppo, trpo and others: Act greedily by the mean of the clipped samples, not the Gaussian's.
        :param shared: For a2c, ppo, trpo and others: Actor and critic are two heads on one body.
        :param gae_lambda: For a2c, trpo, dac: GAE's lambda: from one-step errors at 0 to whole returns at 1. For ppo, ppo-td, ppo-fhtd and others: auto adapts it, from 0.67 to 0.98.
        :param return_lambda: For a2c, ppo, trpo and others: The lambda of the critic's target. None: as gae_lambda.
        :param entropy_weight: For a2c, ppo, trpo and others: The weight of the entropy bonus. For option-critic, dac: The weight of the entropy bonus within options.
        :param value_weight: For a2c, ppo, trpo and others: The weight of half the critic's squared error. For ace: The weight of the critic's loss beside the actors', in their shared layer.
        :param initial_log_std: For a2c, ppo, trpo and others: The Gaussian's log deviation at the start, with bounds at -1 and 1.
        :param critic_lr: For ppo, ppo-td, ppo-fhtd and others: Gives the critic an optimiser of its own. None: one for both networks. For ddpg, td3, quota-continuous and others: The critic's own learning rate. None: as lr.
        :param log_std_drop: For ppo, ppo-td, ppo-fhtd and others: Caps the log deviation at initial_log_std less this.
        :param saturation_weight: For ppo, ppo-td, ppo-fhtd and others: The penalty on a Gaussian's mean that lies far beyond its bounds. For ddpg, td3, quota-continuous and others: Keeps the actor off the flat ends of its tanh, where it would stick. For mrq: The penalty on the actor's squared outputs, with continuous actions.
        :param clip: For ppo, dac, ppo-td and others: How far from 1 the ratio of new to old probability is rewarded.
        :param clip_value: For ppo, ppo-td, ppo-fhtd and others: Clip the change of the critic's value by `clip` too.
        :param normalize_advantage: For ppo, ppo-td, ppo-fhtd and others: Over what advantages are standardised. For iql: Without it, advantage_weight is the paper's beta, per unit of reward.
        :param target_kl: For ppo, ppo-td, ppo-fhtd and others: The policy takes no step once it is 1.5 times this far from the old.
        :param kl_mode: For ppo, ppo-td, ppo-fhtd and others: At target_kl: stop both networks, or only the actor.
        :param max_kl: For trpo: The mean KL divergence from the old policy that a step may have.
        :param damping: For trpo: Added to the diagonal of the Fisher matrix.
        :param cg_steps: For trpo: Iterations of the conjugate gradients that find the step's direction.
        :param search_steps: For trpo: How many step lengths the line search tries.
        :param search_factor: For trpo: The line search's backtracking factor.
        :param switching_cost: For option-critic: What ending an option is charged; more makes options longer.
        :param base: For dac: What trains both levels.
        :param option_entropy_weight: For dac: The weight of the entropy bonus for the choice of option.
        :param noise_std: For ddpg, td3, quota-continuous and others: The exploration noise's deviation, with bounds at -1 and 1.
        :param actor_every_updates: For td3, mvpi, td3-bc: Updates of the critics for each of the actor and the targets. For crossq, flash-sac: Updates of the critics for each of the actor and the temperature.
        :param smoothing_std: For td3, mvpi, mrq and others: The noise on the target's action.
        :param smoothing_clip: For td3, mvpi, mrq and others: The largest size of the noise on the target's action.
        :param critic_hidden: For sac, tqc, crossq and others: The widths of the critics' hidden layers. None: as hidden. For flash-sac: The critics' residual blocks. None: as hidden.
        :param alpha: For sac, tqc, crossq and others: The temperature at the start: what a unit of entropy is worth.
        :param learn_alpha: For sac, tqc, crossq and others: Adjust the temperature to keep the entropy at its target.
        :param target_entropy: For sac, tqc, crossq and others: None: -1 for each continuous dimension, and see entropy_share. For flash-sac: None: that of a Gaussian with a deviation of 0.15.
        :param entropy_share: For sac, tqc, crossq and others: Discrete target entropy, as a share of its most.
        :param critics: For tqc: How many critics there are.
        :param dropped_quantiles: For tqc: How many of the highest pooled quantiles the target leaves out.
        :param adam_beta1: For crossq: The decay of Adam's mean gradient.
        :param renorm_after_batches: For crossq: Batches of plain batch normalisation, before renormalisation.
        :param dropout: For droq: The share of the critics' hidden units that a pass drops.
        :param critic_layer_norm: For droq: As layer_norm, for the critics alone.
        :param longest_noise_steps: For flash-sac: The most steps for which exploration repeats its noise.
        :param members: For sunrise: How many learners there are, each with an actor, two critics and a temperature.
        :param mask_probability: For sunrise: The chance that a member learns from a transition. One always does.
        :param backup_temperature: For sunrise: How steeply a target's weight falls as the critics disagree.
        :param disagreement: For sunrise: Which next actions critics compare at.
        :param exploration: For sunrise: The most promising proposal, or one member for each episode.
        :param optimism: For sunrise: What ucb adds to a proposal's mean value, in deviations.
        :param evaluation: For sunrise: The mean action, or a sample from a random member each step.
        :param member: For sunrise: Only this one acts. They count from 0.
        :param actors: For ace: How many actors propose an action.
        :param depth: For ace: Steps of the model before a value is taken; 0 is Ensemble-DDPG.
        :param train_actors: For ace: On each sample; "chosen" is ACE-Alt.
        :param train_model: For ace: "latent" predicts it, and searches only to act: TM-ACE.
        :param residual_weight: For bi-res-ddpg: The weight of the backward loss: 0 is DDPG, 1 the residual gradient.
        :param residual_form: For bi-res-ddpg: The ablations have one error: the networks that value s', and then s.
        :param model_lr: For mrq: The model's learning rate.
        :param weight_decay: For mrq: Each step shrinks the weights by this share of its rate.
        :param critic_grad_norm: For mrq: The critics' gradients are shortened to this length.
        :param target_every_updates: For mrq: Updates between two copies of all networks into their targets.
        :param model_updates: For mrq: Updates of the model after each copy into the targets.
        :param model_steps: For mrq: How far the model is rolled out in its loss.
        :param reward_weight: For mrq: The weight of the predicted reward in the model's loss.
        :param ending_weight: For mrq: The weight of the predicted termination in the model's loss.
        :param logit_weight: For mrq: The penalty on the actor's squared logits, if all actions are discrete.
        :param shift_pixels: For mrq: A batch's images, if at least 36 wide, are moved at random by up to this.
        :param rho_clip: For off-pac, emphatic-ac, geoff-pac and others: The largest importance ratio in the actor's step.
        :param value_rho_clip: For off-pac, emphatic-ac, geoff-pac and others: The largest importance ratio in the critic's step.
        :param emphasis_lambda: For emphatic-ac, geoff-pac: From Off-PAC's weights at 0 to the whole trace at 1.
        :param trace_rho_clip: For emphatic-ac, geoff-pac: The largest importance ratio within traces.
        :param gamma_hat: For geoff-pac: From the behaviour's states at 0 to the policy's near 1.
        :param shift_lambda: For geoff-pac: How far back the ratio's own gradient is traced.
        :param ratio_clip: For geoff-pac: The largest ratio of states in the actor's step.
        :param normalization_weight: For geoff-pac: The weight of the loss that holds the state ratio's mean at 1.
        :param center_values: For geoff-pac: The ratio's gradient is weighted by values less their running mean.
        :param extra_transitions: For ppo-td: Further actions tried in copies of the simulator.
        :param advantage_gamma: For ppo-td: The discount within advantages. None: as gamma.
        :param horizon: For ppo-fhtd: The value in advantages counts the rewards of this many steps.
        :param horizons: For ppo-fhtd: The critic learns every horizon up to this one. None: as horizon.
        :param least_std: For bc: The smallest deviation of the cloned continuous actions. For iql: The smallest deviation of continuous actions. Without an environment: 0.05.
        :param held_out_share: For bc: The share of episodes kept for validation.
        :param best_share: For bc: Clone only this share, the best by return.
        :param expectile: For iql: From the logged actions' mean value at 0.5 to their best.
        :param advantage_weight: For iql: How much more a better action is cloned. 0 is plain cloning.
        :param degrees_of_freedom: For iql: Fit actions with a Student's t of this many. None: a Gaussian.
        :param q_weight: For td3-bc: The paper's alpha: what value counts for beside cloning. 0 is plain cloning.
        :param penalty_weight: For cql: The paper's alpha, in a batch's units of reward. 0 is DQN.
        """

    @overload
    def __init__(
        self,
        algorithm: type[Agent],
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        steps: int | float | str = ...,
        stop_at_return: float | None = ...,
        stop_after_seconds: float | None = ...,
        seed: int = ...,
        out: str | PathLike[str] | None = ...,
        preset: str | None = ...,
        init_from: str | PathLike[str] | None = ...,
        changed_sensors: Iterable[str | int] | str | int = ...,
        restart: bool = ...,
        allow_code_change: bool = ...,
        env_kwargs: Mapping[str, Any] = ...,
        wrappers: Iterable[Callable[..., Any] | str] | Callable[..., Any] | str = ...,
        eval_env: Any = ...,
        eval_env_kwargs: Mapping[str, Any] = ...,
        env_workers: Literal['auto'] | int = ...,
        masks: bool | str = ...,
        critic_only: Iterable[str] | str = ...,
        drop_keys: Iterable[str] | str = ...,
        layouts: Mapping[str, str] = ...,
        capacity: int | float | str | Mapping[str, int | float | str] | None = ...,
        points_to: str | None = ...,
        mission: bool = ...,
        info_keys: Iterable[str] | str = ...,
        log_info: Iterable[str] | str = ...,
        seed_globals: bool = ...,
        allow_normalizing_wrappers: bool = ...,
        data: Any = ...,
        columns: Mapping[str, Any] = ...,
        updates: int | float | str | None = ...,
        data_share: float = ...,
        teacher: Any = ...,
        teacher_share: float | str | Schedule = ...,
        cloning_updates: int | float | str | None = ...,
        critic_warmup_share: float = ...,
        imitation_weight: float | str | Schedule = ...,
        imitation_noise: float = ...,
        groups: Mapping[str, Any] = ...,
        share_policy: bool = ...,
        identity: bool = ...,
        team_reward: bool = ...,
        discount_per: Literal['step', 'decision'] = ...,
        cost_limit: float | Mapping[str, float] | None = ...,
        reward_weights: Iterable[float] | float = ...,
        reward_shaping: Callable[..., Any] | str | None = ...,
        compute_reward: Callable[..., Any] | str | None = ...,
        late_reward: Callable[..., Any] | str | None = ...,
        reward_workers: int | None = ...,
        pending_episodes: int = ...,
        device: str = ...,
        threads: int | None = ...,
        compile: Literal['auto', 'on', 'off'] | bool = ...,
        precision: Literal['float32', 'bfloat16'] = ...,
        asynchronous: bool = ...,
        progress: bool = ...,
        track: Literal['wandb', 'mlflow'] | None = ...,
        log_every_steps: int | float | str = ...,
        log_gradients: bool = ...,
        eval_every_steps: int | float | str | None = ...,
        eval_episodes: int = ...,
        eval_max_steps: int | float | str | None = ...,
        eval_opponent: Literal['auto', 'self', 'random'] = ...,
        checkpoint_every_steps: int | float | str | None = ...,
        checkpoint_every_seconds: float | None = ...,
        keep_policy_every_steps: int | float | str = ...,
        config: str | Path | None = ...,
        callbacks: Iterable[Callback] | None = ...,
        **settings: Any,
    ) -> None:
        """Learns from one stream of steps that you take: call `act`, take the step, and call `observe`.

        It takes the settings of `train`, and keeps and continues a run's folder in the same way. Use it in a `with`
        block, or call `close`. If your steps have action masks outside the observation, say `masks=True`.
        It leaves signals to your program, but holds a first Ctrl-C back until `act` or `observe` returns, so that leaving
        the block can save.

        :param steps: The budget: calls of an environment's step, summed over the copies.
        :param stop_at_return: The run is finished once an evaluation's mean return is at least this.
        :param stop_after_seconds: Save and stop after training this long. The same command goes on.
        :param seed: Every random stream of the run derives from it.
        :param out: The run's folder; an existing run there is continued. None: a new one under runs/.
        :param preset: Tuned settings to start from: auto (the environment's, if any), none, or a name.
        :param init_from: A run's folder or a policy file, whose weights a new run starts from.
        :param changed_sensors: Inputs added or removed since init_from; old=new renames one.
        :param restart: Move the run in `out` aside, and start again.
        :param allow_code_change: Continue the run although your code was edited.
        :param env_kwargs: Arguments for building the environment.
        :param wrappers: Applied in order, to the evaluation environment too.
        :param eval_env: Another environment to evaluate on, such as held-out data.
        :param eval_env_kwargs: eval_env's arguments, or changes to env_kwargs.
        :param env_workers: Processes that step the environments; 0 for none. auto: if safe and quicker.
        :param masks: Obey an action mask if there is one. Text names the method or key that gives it.
        :param critic_only: Observation keys that only the critic sees, so that the policy needs none.
        :param drop_keys: Observation keys to ignore.
        :param layouts: By key: channels_first, channels_last, vector or set.
        :param capacity: The most entities in a Sequence or a Graph: one number, or one for each by name.
        :param points_to: A set in the observation. The action is then the choice of one of its entities.
        :param mission: Read the mission of a MiniGrid or BabyAI id, where that varies.
        :param info_keys: Entries of info that the agent gets as batch.info.
        :param log_info: Entries of info to log when an episode ends.
        :param seed_globals: Give each environment seeded states of its own for random, np.random and torch.
        :param allow_normalizing_wrappers: Train through Gymnasium's, although no policy has their statistics.
        :param data: Logged steps: a file, a table, a Minari dataset, a run's folder or a canter.Dataset.
        :param columns: The data's own name for each role: obs, action, reward...
        :param updates: Without an environment: the budget, in place of steps. None: 30,000.
        :param data_share: With an environment: the share of each replayed batch that is data. 0 ignores them.
        :param teacher: A rule, a policy or a run's folder that the agent imitates, and then improves on.
        :param teacher_share: The teacher's share of the steps.
        :param cloning_updates: Behaviour cloning at the start. None: steps / 4, and at most 5,000.
        :param critic_warmup_share: After cloning, only the critic learns for this share of the run.
        :param imitation_weight: The strength of imitation after cloning.
        :param imitation_noise: The cloned policy's exploration noise, for actions scaled to -1 and 1.
        :param groups: Each group's agents, or patterns, share a policy.
        :param share_policy: Agents outside `groups` share a policy if their spaces are equal.
        :param identity: Tell a shared policy which agent it acts for.
        :param team_reward: Every agent learns from the sum of all agents' rewards.
        :param discount_per: Apply gamma at each step, or at each of an agent's turns.
        :param cost_limit: A limit on an episode's mean total of info["cost"]; or several, by key of info.
        :param reward_weights: For a reward that is a vector: what each part is worth.
        :param reward_shaping: Your function from a batch of steps to the rewards that the agent learns from.
        :param compute_reward: With hindsight: takes the place of the environment's method of that name.
        :param late_reward: Your function that scores a finished episode. For agents with a replay.
        :param reward_workers: Processes that run late_reward. None: one a core.
        :param pending_episodes: An episode's late reward is taken when this many more have ended.
        :param device: cpu, cuda, cuda:N, or auto: a GPU if there is one and the updates are large.
        :param threads: None: chosen by the size of an update.
        :param compile: auto compiles unless the run is too short to repay it.
        :param precision: bfloat16 speeds up large matrix products in updates.
        :param asynchronous: Learn in a second thread while the environments step, on slightly older weights.
        :param progress: Show progress and a summary.
        :param track: Also send the settings, the metrics and the final policy there.
        :param log_every_steps: Steps between two rows of metrics.csv.
        :param log_gradients: Also log the length of each layer's gradient, as grad_norm/LAYER.
        :param eval_every_steps: 0: never evaluate. None: a tenth of the run, and at least 5,000.
        :param eval_episodes: Episodes in each evaluation.
        :param eval_max_steps: An evaluation plays only as many of them as fit in this many steps.
        :param eval_opponent: For several agents. auto: random, if they compete.
        :param checkpoint_every_steps: 0: not by steps. None: 100,000, but at most every 10 seconds.
        :param checkpoint_every_seconds: None: not by the clock.
        :param keep_policy_every_steps: Keep a copy of the policy this often; 0 for never.
        :param config: A TOML file of settings, which the keywords override.
        :param callbacks: Your own code, which is called during training.
        """
