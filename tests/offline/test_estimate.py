import copy
import random
import warnings

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

from canter import CanterError, CanterWarning, offline
from canter.data.reading import read_log
from canter.linear import FiniteEnv, FiniteMDP, exact
from canter.offline.clock import clock_of, is_hidden
from canter.offline.querying import query_policy

BRIEF = {"gamma": 0.5, "methods": "fqe", "seeds": 1, "updates": 5, "target_every_updates": 1, "progress": False}
BEHAVIOUR = [[0.8, 0.2], [0.8, 0.2], [0.2, 0.8]]
GOOD = {"seeds": 1, "updates": 3000, "hidden": (16,), "lr": "3e-3:0", "batch_size": 128, "progress": False}


@pytest.fixture(scope="module")
def corridor(make_policy, draw):
    """From state 0, action 1 walks on and action 0 mostly stays. State 2 pays well, and often ends the episode."""
    stay, walk = np.eye(3), np.roll(np.eye(3), 1, axis=1)
    transitions = np.stack([0.7 * stay + 0.3 * walk, 0.1 * stay + 0.9 * walk], 1)
    terminated = np.zeros((3, 2, 3), bool)
    terminated[2, :, 0] = True
    mdp = FiniteMDP(transitions, [[1, 3], [1, 3], [7, 4]], 0.8, [1, 0, 0], terminated)
    policy = make_policy(lambda: FiniteEnv(mdp))
    return mdp, policy, draw(mdp, BEHAVIOUR)


def table_of(policy):
    return np.array([policy.inspect(state)["probabilities"] for state in range(3)])


def sampling(policy):
    policy = copy.copy(policy)
    policy.sample = True
    return policy


def test_every_method_finds_the_return_of_episodes_that_terminate(corridor):
    mdp, policy, data = corridor
    true = exact.discounted_return(mdp, table_of(policy))
    assert exact.discounted_return(mdp, BEHAVIOUR) < true - 2
    assert exact.discounted_return(mdp.restarting(), table_of(policy)) > true + 2
    result = offline.estimate(sampling(policy), data, gamma=0.8, **GOOD | {"seeds": 3})
    assert list(result.values) == ["fqe", "gradient-dice", "gen-dice", "dual-dice"]
    assert result.table["mean"].tolist() == pytest.approx([true] * 4, abs=1)
    assert result.values["fqe"] == pytest.approx([true] * 3, abs=0.1)
    assert result.ratios["gen-dice"].shape == (3, len(data["reward"]))


@pytest.mark.filterwarnings("ignore:After every time limit")
def test_a_clock_that_the_observation_lacks_is_added_and_one_that_it_shows_is_not(make_policy):
    """Only the first hour of each day pays, twice as much for action 1. A day has three."""
    policy = make_policy(lambda: FiniteEnv(FiniteMDP(np.ones((3, 2, 3)) / 3, np.zeros((3, 2)), 0.5, [1, 0, 0])))
    time, action = np.arange(180) % 3, np.random.default_rng(0).integers(2, size=180)
    data = {"action": action, "reward": 7.0 * (time == 0) * (1 + action), "truncated": time == 2}
    blind, shown = data | {"obs": 0 * time, "next_obs": 0 * time}, data | {"obs": time, "next_obs": (time + 1) % 3}
    result = offline.estimate(policy, blind, gamma=0.5, methods="fqe", **GOOD | {"updates": 900})
    assert result.values["fqe"] == pytest.approx([8 * (1 + policy(0))], rel=0.03)  # 7 / (1 - 0.5**3). Without it, 4.7.
    transitions = query_policy(policy, read_log(shown), 0.5, 0)
    assert clock_of(transitions).limit == 3
    assert not is_hidden(clock_of(transitions), transitions)


@pytest.mark.parametrize(
    ("cut", "terminated", "limit"),
    [
        ([24] * 12, [5] * 40, 23),
        ([24] * 20 + [10, 13] * 8, [], 23),  # Gaps have split some days.
        ([4] * 12, [50] * 12, None),  # Some were abandoned.
        ([24] * 9, [], None),
        (range(10, 40), [], None),
    ],
)
def test_what_counts_as_a_time_limit(cut, terminated, limit, corridor):
    lengths = [*cut, *terminated]
    table = pd.DataFrame({"episode": np.repeat(np.arange(len(lengths)), lengths), "obs": 0, "action": 0, "reward": 0.0})
    table["terminated"] = (table["episode"] >= len(cut)) & (table["episode"].diff(-1) != 0)
    clock = clock_of(query_policy(corridor[1], read_log(table), 0.5, 0))
    assert (clock and clock.limit) == limit


@pytest.mark.long
def test_dice_finds_a_long_return_from_episodes_that_fall_or_run_out_of_time(make_policy, play):
    """Each step pays 1. Action 0 goes towards the edge, where it may end the episode, and action 1 goes back."""
    transitions = np.eye(5)[[[1, 0], [2, 0], [3, 1], [4, 2], [4, 4]]]
    transitions[3, 0] = [0, 0, 0, 0.8, 0.2]
    mdp = FiniteMDP(transitions, 1, 0.99, start=np.eye(5)[0], terminated=np.arange(5) == 4)
    policy, generator = make_policy(lambda: FiniteEnv(mdp)), np.random.default_rng(0)
    data = play(gymnasium.wrappers.TimeLimit(FiniteEnv(mdp), 20), lambda _: int(generator.random() > 0.75), 1000)
    assert min(sum(data["terminated"]), sum(data["truncated"])) > 200
    true = exact.discounted_return(mdp, [policy.inspect(state)["probabilities"] for state in range(5)])
    assert exact.discounted_return(mdp, [0.75, 0.25]) < true - 15
    methods = ["gradient-dice", "gen-dice", "dual-dice"]
    result = offline.estimate(sampling(policy), data, methods=methods, **GOOD | {"seeds": 3})
    assert result.table["mean"].tolist() == pytest.approx([true] * 3, rel=0.2)
    assert result.ratios["gen-dice"].mean() == pytest.approx(1, abs=0.2)


@pytest.mark.long
def test_every_method_finds_the_rate_when_terminations_restart(corridor):
    mdp, policy, data = corridor
    true = exact.reward_rate(mdp, np.eye(2)[[policy(state) for state in range(3)]])
    # Where a termination seems to lead must not count.
    data = data | {"next_obs": np.where(data["terminated"], 2, data["next_obs"])}
    result = offline.estimate(policy, data, rate=True, **GOOD)
    assert list(result.values) == ["diff-sgq", "diff-gq1", "diff-gq2", "gradient-dice", "gen-dice"]
    assert abs(data["reward"].mean() - true) > 1
    # GradientDICE's estimate varies by 0.26 from seed to seed, and so from processor to processor.
    assert (abs(result.table["mean"] - true) < [0.3, 0.3, 0.3, 0.8, 0.3]).all()
    assert "Reward rate, from 3,900 transitions" in str(result)


@pytest.mark.parametrize(("ending", "expected"), [("terminated", 3.0), ("truncated", 6.0)])
def test_only_termination_stops_the_return(corridor, ending, expected):
    data = {"obs": [0, 0], "action": [0, 1], "reward": [3, 3], "next_obs": [0, 0]}
    data |= {"terminated": [False] * 2, ending: [True] * 2}
    assert offline.estimate(corridor[1], data, **BRIEF).values["fqe"] == pytest.approx([expected])


def test_divergence_is_a_result(corridor):
    _, policy, data = corridor
    wild = {"methods": ["gen-dice"], "seeds": 2, "optimizer": "sgd", "lr": 100, "updates": 100, "progress": False}
    result = offline.estimate(policy, data, hidden=4, **wild)
    assert result.table.loc["gen-dice", "diverged"] == 2
    assert str(result).endswith("gen-dice      diverged")

    partly = offline.Estimates(0.9, 10, 1, {"fqe": np.array([1, np.nan, 2])}, {})
    assert "1.5 (1 to 2 over 2 seeds; 1 of 3 diverged)" in str(partly)


def test_a_subclass_is_a_method_and_global_state_is_left_alone(corridor):
    class Hopeful(offline.FQE):
        class Settings(offline.FQE.Settings):
            hope: float = 0.0

        def target(self, sample):
            return super().target(sample) + self.settings.hope

    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before, (_, policy, data) = state(), corridor
    result = offline.estimate(policy, data, **BRIEF | {"methods": ["fqe", Hopeful], "seeds": 2}, hope=5)
    assert (result.values["Hopeful"] > result.values["fqe"]).all()
    assert result.table.loc["fqe", "std"] > 0
    assert state() == before


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"gamma": 1}, "Choose gamma < 1"),
        ({"rate": True}, "gamma or rate"),
        ({"rate": True, "gamma": None, "methods": "dual-dice"}, "dual-dice estimates a discounted return, not a"),
        ({"methods": "diff-gq1"}, "choose from fqe, gradient-dice"),
        ({"methods": "gendice"}, "Did you mean 'gen-dice'"),
        ({"update": 5}, "Did you mean 'updates'"),
        ({"normalization_weight": 2}, "no setting 'normalization_weight' for fqe"),
        ({"seeds": 0}, "seeds=0"),
    ],
)
def test_questions_that_cannot_be_answered(corridor, asked, message):
    with pytest.raises(CanterError, match=message):
        offline.estimate(corridor[1], corridor[2], **BRIEF | asked)


def test_too_few_refreshes_for_the_horizon_warn(corridor):
    with pytest.warns(CanterWarning, match="Raise updates to 300"):
        offline.estimate(corridor[1], corridor[2], **BRIEF | {"gamma": 0.99})


def test_a_long_horizon_gets_the_updates_that_it_needs(corridor):
    assert [offline.FQE.settings_for(gamma, {}).updates for gamma in (0.9, 0.99, 0.999)] == [20_000, 20_000, 125_000]
    assert offline.FQE.settings_for(0.999, {"updates": 20_000}).updates == 20_000
    with pytest.raises(CanterError, match="Give updates=125000000"):
        offline.estimate(corridor[1], corridor[2], gamma=0.999999)


@pytest.fixture(scope="module")
def cart(make_policy, play):
    data = play("CartPole-v1", None, 6)
    return make_policy("CartPole-v1"), {name: np.array(column) for name, column in data.items()}


def test_columns_as_people_keep_them_give_one_result(cart):
    policy, data = cart
    np.savez("data.npz", **data)
    frozen = {name: np.broadcast_to(column, column.shape) for name, column in data.items()}
    padded = {name: column.reshape(len(column), -1).astype(float) for name, column in data.items()}
    frame = pd.DataFrame({name: list(column) for name, column in data.items()})
    with warnings.catch_warnings(action="error"):
        found = [offline.estimate(policy, each, **BRIEF) for each in (data, "data.npz", frozen, padded, frame)]
    assert len({each.values["fqe"].item() for each in found}) == 1
    assert found[0].episodes == 6


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("action", lambda column: column[1:], r"action has shape \(\d+,\), where"),
        ("obs", lambda column: column[:, :3], r"obs has shape \(\d+, 3\), where \(\d+, 4\)"),
        ("obs", lambda column: [*column[1:], [0]], "rows of one shape"),
        ("action", lambda column: column + 1, "has 2 in action"),
        ("action", lambda column: column / 2, "has 0.5 in action"),
        ("reward", lambda column: np.append(column[1:], np.nan), r"Row \d+ of the data has no number .* in reward"),
        ("reward", lambda column: column[:0], "no transitions"),
        ("terminated", lambda column: 2 * column, "true or false"),
        ("terminated", np.zeros_like, "neither begins an episode nor follows"),
        ("next_obs", lambda column: column[::-1], "Row 1 of the data neither begins"),
        ("action", np.zeros_like, "never takes action 1"),
    ],
)
def test_bad_columns_are_refused_by_name(cart, name, change, message):
    policy, data = cart
    with pytest.raises(CanterError, match=message):
        offline.estimate(sampling(policy), data | {name: change(data[name])}, **BRIEF)


def test_what_is_not_data_is_refused(cart):
    policy, data = cart
    np.savez("pickled.npz", **data | {"obs": np.array([{}] * 3)})
    renamed = {"rewards" if name == "reward" else name: column for name, column in data.items()}
    cases = {"plain arrays": "pickled.npz", "Did you mean 'rewards'": renamed, "A list is not": [], "or Minari": "gone"}
    for message, given in cases.items():
        with pytest.raises(CanterError, match=message):
            offline.estimate(policy, given, **BRIEF)


def test_a_reset_observation_logged_as_a_successor_is_left_out(cart):
    policy, data = cart
    cut = np.asarray(data["terminated"])
    wrong = data | {"next_obs": np.roll(data["obs"], -1, 0), "truncated": cut, "terminated": data["truncated"]}
    found = []
    for reward in (data["reward"], np.where(cut, 1000, data["reward"])):
        with pytest.warns(CanterWarning, match="6 transitions are left out"):
            found.append(offline.estimate(policy, wrong | {"reward": reward}, **BRIEF | {"methods": None}))
    assert found[0].transitions == len(cut) - 6
    assert found[0].values["gen-dice"] == found[1].values["gen-dice"]
    assert ((found[0].ratios["gen-dice"][0] == 0) == cut).all()


def test_an_action_that_is_missing_in_one_state_counts_if_the_policy_gets_there(corridor, draw):
    mdp, policy, _ = corridor
    behaviour = np.full((3, 2), 0.5)
    behaviour[1] = np.eye(2)[1 - policy(1)]
    data = draw(mdp, behaviour)
    with pytest.raises(CanterError, match=f"never takes action {policy(1)} at obs 1"):
        offline.estimate(policy, data, **BRIEF | {"gamma": 0.9})
    with warnings.catch_warnings(action="error"):  # From state 2, the episode ends before state 1.
        offline.estimate(policy, data | {"first": data["obs"] == 2}, **BRIEF)


@pytest.fixture(scope="module")
def pendulum_policy(make_policy):
    return make_policy("Pendulum-v1")


def test_continuous_actions_far_from_the_logged_ones(pendulum_policy, play):
    policy = pendulum_policy  # Its torque is nearly 0.
    with pytest.raises(CanterError, match="never takes action near"):
        offline.estimate(policy, play("Pendulum-v1", lambda obs: 1.5 + obs[:1] / 4, 1), **BRIEF)
    with pytest.warns(CanterWarning, match="extrapolation"):
        offline.estimate(policy, play("Pendulum-v1", lambda obs: 2 * np.sign(obs[2:]), 4), **BRIEF)
    with warnings.catch_warnings(action="error"):
        offline.estimate(policy, play("Pendulum-v1", None, 2), **BRIEF)


def test_dice_is_not_used_unasked_for_a_deterministic_continuous_policy(pendulum_policy, play):
    policy, data = pendulum_policy, play("Pendulum-v1", None, 2)
    with pytest.warns(CanterWarning, match="no density ratio .* from gen-dice"):
        offline.estimate(policy, data, **BRIEF | {"methods": ["fqe", "gen-dice"]})
    with warnings.catch_warnings(action="error"):
        assert list((result := offline.estimate(policy, data, **BRIEF | {"methods": None})).values) == ["fqe"]
        assert len(offline.estimate(sampling(policy), data, **BRIEF | {"methods": None}).values) == 4
    with pytest.warns(CanterWarning, match="no density ratio"):
        assert result.ratios["gen-dice"].shape[1] == result.transitions


@pytest.mark.parametrize("memory", [{"memory": "lstm"}, {"frame_stack": 3}, {"algorithm": "option-critic"}])
def test_a_policy_with_memory_is_asked_as_if_it_had_seen_each_episode(make_policy, play, memory):
    env = "CartPole-v1" if "algorithm" in memory else "Pendulum-v1"
    policy, data = make_policy(env, **memory), play(gymnasium.make(env, max_episode_steps=5), None, 3)
    at_starts, at_successors = [], []
    for row in range(15):
        if row % 5 == 0:
            policy.reset()
            at_starts.append(policy(data["obs"][row]))
        at_successors.append(policy(data["next_obs"][row]))
    found = query_policy(policy, read_log(data), 0.9, 0)
    assert found.policy_action["action/action"][:, 0] == pytest.approx(
        np.array(at_successors + at_starts), rel=1e-3, abs=1e-7
    )
    assert len(found.state) > 1
    for name, column in found.state.items():  # A successor's state is the next row's.
        assert (found.query_state[name][:4] == column[1:5]).all()
    assert np.isfinite(offline.estimate(policy, data, **BRIEF).values["fqe"]).all()

    shuffled = {name: column[::-1] for name, column in data.items()} | {"first": np.arange(15) % 5 == 4}
    with pytest.raises(CanterError, match="whole episodes"):
        offline.estimate(policy, shuffled, **BRIEF)
    if "algorithm" in memory:
        with pytest.raises(CanterError, match="carries a random option"):
            offline.estimate(sampling(policy), data, **BRIEF)


def test_a_seat_is_asked_with_its_own_identity():
    games = pytest.importorskip("games")
    frames = [{"ant_0": (word, 1), "ant_1": (word, 1)} for word in ("acts", "acts", "wins")]
    team = games.train("ppo", lambda: games.Scripted(frames), steps=16, identity=True).policy
    data = {"obs": [[0, 1]] * 3, "action": [0, 1, 2], "reward": [1, 2, 3], "next_obs": [[1, 1]] * 3}
    data["terminated"] = [True] * 3
    assert query_policy(team["ant_1"], read_log(data), 0.9, 0).state["obs/identity"].tolist() == [1] * 3
    with pytest.raises(CanterError, match="one seat's"):
        offline.estimate(team, data, **BRIEF)
    with pytest.raises(CanterError, match="several agents"):
        offline.collect(team, lambda: games.Scripted(frames), "data")


class Awkward(gymnasium.Env):
    observation_space = spaces.Dict(
        [
            ("view", spaces.Box(0, 255, (32, 32, 3), np.uint8)),
            ("arm", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-1, 1, ())])),
            ("bits", spaces.MultiBinary(2)),
            ("secret", spaces.Box(-1, 1, (2,))),
            ("note", spaces.Text(4)),
        ]
    )
    action_space = spaces.Dict(
        [("tool", spaces.MultiDiscrete([2, 3], start=[1, 0])), ("push", spaces.Box(-3, 5, (1,)))]
    )

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.left = 4
        return self.observation_space.sample(), {"action_mask": {"tool": [1, 1, 0, 1, 1]}}

    def step(self, action):
        self.left -= 1
        mask = {"tool": [1, 1, 0, 1, 1] if self.left else [0] * 5}
        return self.observation_space.sample(), action["push"][0], not self.left, False, {"action_mask": mask}


def test_nested_spaces_and_masks_read_alike_from_a_dataset_and_from_rows(make_policy):
    minari = pytest.importorskip("minari")
    policy = make_policy(Awkward, drop_keys=("note",), critic_only=("secret",))
    rows = []

    class Noted(gymnasium.Wrapper):
        def reset(self, **seeding):
            self.obs, info = super().reset(**seeding)
            return self.obs, info

        def step(self, action):
            next_obs, reward, terminated, *_ = result = super().step(action)
            rows.append({"obs": self.obs, "action": action, "reward": reward, "next_obs": next_obs})
            rows[-1]["terminated"], self.obs = terminated, next_obs
            return result

    offline.collect(policy, Awkward, "data", episodes=5, epsilon=0.7, wrappers=[Noted])
    data = {name: [row[name] for row in rows] for name in rows[0]}
    assert all(action["tool"][1] != 0 for action in data["action"])
    with pytest.raises(CanterError, match="action masks"):
        offline.estimate(policy, data, **BRIEF)
    data |= dict.fromkeys(("mask", "next_mask"), [[1, 1, 0, 1, 1]] * 20)
    stored, given = (query_policy(policy, read_log(each), 0.9, 0) for each in ("data", data))
    assert "obs/secret" in stored.state
    for name in ("state", "action", "policy_action"):
        np.testing.assert_equal(
            *({key: rows[:3] for key, rows in getattr(each, name).items()} for each in (stored, given))
        )
    np.testing.assert_equal(stored.state, given.state)  # Images too: they are not compressed with loss.

    public = data | {name: [{**obs, "secret": None} for obs in data[name]] for name in ("obs", "next_obs")}
    for obs in public["obs"]:
        del obs["secret"]
    for each in (public, minari.MinariDataset("data/data")):
        assert np.isfinite(offline.estimate(policy, each, **BRIEF, batch_size=4).values["fqe"]).all()


def test_values_for_each_transition_follow_the_rows_of_a_shuffled_table(cart):
    policy, data = cart
    count, space = len(data["reward"]), gymnasium.make("CartPole-v1").observation_space
    data = data | {"episode": np.append(0, data["terminated"][:-1].cumsum()), "time": np.arange(count)}
    order, weight = np.random.default_rng(0).permutation(count), np.linspace(0, 2, count)

    def per_transition(rows):
        table = {name: column[rows] for name, column in data.items()}
        result = offline.estimate(policy, table, methods="gen-dice", seeds=1, updates=5, progress=False)
        model = offline.reverse_values(table, space, weight=weight[rows], updates=5, hidden=(4,))
        return result.ratios["gen-dice"][0], model.anomaly_scores(table)

    for in_order, shuffled in zip(per_transition(np.arange(count)), per_transition(order), strict=True):
        assert not np.array_equal(in_order[order], in_order)
        assert np.array_equal(in_order[order], shuffled)
