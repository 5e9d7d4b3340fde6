"""Tables as people really keep them."""

import re
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import plant
import pytest
from gymnasium import spaces
from outcomes import differing, final_state
from plant import COLUMNS

import canter
from canter import CanterError, CanterWarning
from canter.data import files
from canter.data.reading import read_log
from canter.data.rows import checked_steps, fingerprint_of, stored_columns
from canter.data.spaces import codec_of
from canter.envs.options import EnvOptions
from canter.nets.actions import ActionMap

WITH_MODE = COLUMNS | {"obs": ["temperature", "price", "mode"]}


def stored(data, columns=COLUMNS, **declared):
    log = read_log(canter.Dataset(data, columns, **declared))
    codec, _ = codec_of(log, EnvOptions(float64_keys=None), None)
    return stored_columns(*checked_steps(log, codec, in_order=True), codec, ActionMap(codec.spaces, "any"), {})


def saved(text):
    Path("logs.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return "logs.csv"


def csv(table=None, **options):
    return (plant.table() if table is None else table).to_csv(index=False, **options)


def test_successors_and_endings_by_hand():
    rows = [("b", 1, 21, 1, 0.5, 0), ("a", 2, 12, 2, 3, 1), ("a", 0, 10, 0, 1, 0), ("b", 0, 20, 4, 0.25, 0)]
    rows += [("a", 1, 11, 1, 2, 0), ("b", 2, 22, np.nan, np.nan, np.nan)]
    table = pd.DataFrame(rows, columns=["episode", "time", "obs", "action", "reward", "terminated"])
    found = stored(table, None, action_space=spaces.Box(0, 4, (1,)))
    assert found["obs/obs"].ravel().tolist() == [20, 21, 22, 10, 11, 12, 12]
    assert found["first"].tolist() == [1, 0, 0, 1, 0, 0, 0]
    assert found["action"][~found["first"]].ravel().tolist() == [1, -0.5, -1, -0.5, 0]
    assert found["reward"].tolist() == [0, 0.25, 0.5, 0, 1, 2, 3]
    assert found["truncated"].tolist() == [0, 0, 1, 0, 0, 0, 0]
    assert found["terminated"].tolist() == [0, 0, 0, 0, 0, 0, 1]


def workbook(**options):
    with pd.ExcelWriter("logs.xlsx") as writer:
        plant.table().to_excel(writer, index=False, **options)
        if options:
            writer.book.active["A1"] = "Line 3, March"
    return "logs.xlsx"


def parquet():
    table = plant.table()
    duckdb.from_df(table).write_parquet("logs.parquet")
    return "logs.parquet"


AS_SAVED = {
    "plain": lambda: saved(csv()),
    "german": lambda: saved(csv(sep=";", decimal=",", date_format="%d.%m.%Y %H:%M", lineterminator="\r\n")),
    "american": lambda: saved(csv(date_format="%m/%d/%Y %I:%M %p")),
    "short-years": lambda: saved(csv(date_format="%d/%m/%y %H:%M")),
    "month-names": lambda: saved(csv(date_format="%d-%b-%y %H:%M:%S", sep="\t")),
    "byte-order-mark": lambda: saved("\ufeff" + csv()),
    "upper-case": lambda: saved(csv().upper()),
    "spaces": lambda: saved(csv().replace(",", ", ")),
    "title": lambda: saved("Line 3\n\n" + csv()),
    "padded-title": lambda: saved("Line 3;;;;;;\n;;;;;;\n" + csv(sep=";", decimal=",") + ";;;;;;\n"),
    "empty-rows": lambda: saved(csv().replace("\n", "\n\n", 9) + ",,,,,,\n\n"),
    "line-of-spaces": lambda: saved(csv().replace("\n", "\n  \n", 3)),
    "mixed-line-ends": lambda: saved(csv().replace("\n", "\r\n", 9)),
    "note-in-the-margin": lambda: saved(
        csv().replace("\n", ",\n", 4).replace(",\n", ",checked\n", 3).replace("checked", "", 1)
    ),
    "newest-first": lambda: saved(csv(plant.table()[::-1])),
    "workbook": workbook,
    "workbook-with-title": lambda: workbook(startrow=2),
    "parquet": parquet,
    "columns": lambda: {name: column.to_numpy() for name, column in plant.table().items()},
}


@pytest.mark.parametrize("kind", AS_SAVED)
def test_a_file_as_it_is_saved_reads_as_the_clean_table(kind):
    assert fingerprint_of([stored(AS_SAVED[kind](), WITH_MODE)]) == fingerprint_of([stored(plant.table(), WITH_MODE)])


def test_it_then_gives_the_same_policy():
    runs = [plant.train(data, columns=WITH_MODE) for data in (plant.table(), AS_SAVED["padded-title"]())]
    assert differing(*(final_state(run.path) for run in runs)) == []


def changed(row, column, value, **options):
    table = plant.table().astype({column: object})
    table.loc[row, column] = value
    return saved(csv(table, **options))


THOUSANDS = plant.table().assign(price=[f"{1001 + each:,}" for each in range(30)])
DAILY = plant.table(3, 2).assign(day=0, when=[f"0{day}/0{month}/2024" for month in (1, 2) for day in (1, 2, 3)])
REFUSED = {
    "gap": (lambda: changed(7, "price", None), {}, r"Row 9 of logs.csv has no number .* in price"),
    "nan": (lambda: changed(7, "profit", "NaN"), {}, r"Row 9 of logs.csv has no number .* in profit"),
    "no-episode": (lambda: changed(3, "day", None), {}, r"Row 5 of logs.csv has no number .* in day"),
    "historian": (lambda: changed(7, "price", "Bad Input"), {}, r"Row 9 of logs.csv has 'Bad Input' in price"),
    "bad-date": (lambda: changed(7, "when", "noon"), {}, r"Row 9 of logs.csv has 'noon' in when"),
    "repeat": (lambda: changed(7, "when", plant.table()["when"][6]), {}, r"Row 9 of logs.csv has the same when"),
    "thousands": (lambda: saved(csv(THOUSANDS)), {}, r"'1,001' in price.*decimals or thousands"),
    "day-or-month": (lambda: saved(csv(DAILY)), {}, r"either the day or the month"),
    "stray-comma": (lambda: saved(csv() + "9,2024-05-01,2,1,5,eco,3,4\n"), {}, r"Row 32 .* more cells than the header"),
    "points-among-commas": (
        lambda: saved(csv(THOUSANDS.assign(price="1.020"), sep=";", decimal=",")),
        {},
        r"the points in price may mark decimals or thousands",
    ),
    "year-or-day": (
        lambda: saved(csv(plant.table(2, 24).assign(day=0), date_format="%y-%m-%d %H:%M")),
        {},
        r"or the year",
    ),
    "typo-below-title": (lambda: workbook(startrow=2), {"action": "powr"}, r"Did you mean 'power'"),
    "done-beside-truncated": (lambda: plant.table().assign(done=0, truncated=0), {}, r"'done' does not say how"),
    "terminal": (lambda: plant.table().assign(terminal=0), {}, r"'terminal' does not say how"),
    "mask-of-texts": (lambda: plant.table().assign(a=1, b=1), {"action": "mode", "mask": ["a", "b"]}, r"mask's order"),
    "typo": (plant.table, {"reward": "proffit"}, r"no column 'proffit'.*Did you mean 'profit'"),
    "role": (plant.table, {"rewards": "profit"}, r"Did you mean 'reward'"),
    "done": (lambda: plant.table().assign(Done=0), {}, r"'Done' does not say how.*'terminated'.*'truncated'"),
    "late-rewards": (lambda: plant.table().assign(profit=np.arange(30) % 5 // 4), {}, r"'terminated': True"),
    "single-rows": (lambda: plant.table().assign(day=range(30)), {}, r"No row of the data has a successor"),
    "encoding": (lambda: saved(csv().replace("eco", "\xe9co").encode("cp1252")), {}, r"UTF-8"),
    "empty": (lambda: saved(""), {}, r"no rows in logs.csv"),
    "no-file": (lambda: saved("") and "log.csv", {}, r"Did you mean 'logs.csv'"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_fault_is_named(fault):
    make, roles, message = REFUSED[fault]
    with pytest.raises(CanterError, match=message):
        stored(make(), COLUMNS | roles)


def test_an_action_outside_its_bounds_or_its_mask_is_named():
    with pytest.raises(CanterError, match=r"Row 9 of logs.csv has 5.5 in power.*from 0 to 5"):
        stored(changed(7, "power", 5.5), action_space=spaces.Box(0, 5, (1,)))
    table = plant.table().assign(power=np.arange(30) % 2, off=1, on=np.arange(30) != 11)
    with pytest.raises(CanterError, match=r"Row 11 of the data has 1 in power.*mask forbids"):
        stored(table, COLUMNS | {"mask": ["off", "on"]})


def steps_of(roles=None, **columns):
    """Each transition's observation and successor, and whether it terminated."""
    log = read_log(pd.DataFrame(columns), roles)
    successors = np.where(log.terminated, -1, log.numbers("next_obs"))
    return list(zip(log.numbers("obs").tolist(), successors.tolist(), strict=True))


@pytest.mark.parametrize("ending", ["column", "all", "first"])
def test_a_row_with_only_the_final_observation_terminates_the_step_before_it(ending):
    filled, marks = (
        [1, 1, np.nan] * 2,
        {"first": [1, 0, 0] * 2} if ending == "first" else {"episode": [0, 0, 0, 1, 1, 1]},
    )
    marks |= {"terminated": [0, 0, 1] * 2} if ending == "column" else {}
    roles = None if ending == "column" else {"terminated": True}
    assert steps_of(roles, obs=range(6), action=filled, reward=filled, **marks) == [(0, 1), (1, -1), (3, 4), (4, -1)]


def test_done_beside_truncated_terminates_only_where_that_is_false():
    flags = {"done": [0, 0, 1, 0, 1], "truncated": [0, 0, 1, 0, 0]}
    found = steps_of({"terminated": "done"}, obs=range(5), action=1, reward=1, **flags)
    assert found == [(0, 1), (1, 2), (3, 4), (4, -1)]


def test_transitions_that_all_terminate_need_their_episodes():
    rows = {"obs": range(4), "next_obs": range(1, 5), "action": 1, "reward": 1}
    assert steps_of({"terminated": True}, first=[1, 0, 1, 0], **rows) == [(0, 1), (1, -1), (2, 3), (3, -1)]
    with pytest.raises(CanterError, match="nothing says where one ends"):
        steps_of({"terminated": True}, **rows)


def test_episodes_may_take_turns_but_a_name_that_returns_is_asked_about():
    rows = {"obs": range(6), "action": 1, "reward": 1}
    assert steps_of(episode=["a", "b"] * 3, **rows) == [(0, 2), (2, 4), (1, 3), (3, 5)]
    with pytest.raises(CanterError, match="Row 4 of the data returns to an episode"):
        steps_of(episode=["Mon", "Mon", "Tue", "Tue", "Mon", "Mon"], **rows)


def test_a_log_of_working_hours_is_cut_each_night():
    hours = (24 * np.arange(9)[:, None] + np.arange(5)).ravel()
    with pytest.warns(CanterWarning, match="7 other gaps"):
        found = steps_of(obs=hours, time=hours, action=1, reward=1)
    assert [after - before for before, after in found] == [1] * 36


def test_yes_and_no_are_categories_unless_they_are_flags():
    table = plant.table().assign(mode=["yes", "no"] * 15, terminated=["no", "no", "no", "no", "yes"] * 6)
    run = plant.train(table, columns=COLUMNS | {"obs": ["price", "mode"], "action": "mode"})
    assert run.policy(table.iloc[0]) in ("yes", "no")
    assert read_log(table, COLUMNS).terminated.sum() == 6


def test_a_gap_in_time_cuts_its_episode():
    with pytest.warns(CanterWarning, match="Row 9 of logs.csv comes after a gap in when"):
        found = stored(saved(csv(plant.table().drop(7))))
    assert np.flatnonzero(found["first"]).tolist() == [0, 5, 7, 9, 14, 19, 24]


def test_done_of_one_length_is_doubted():
    with pytest.warns(CanterWarning, match="has 5 steps, as if by a time limit"):
        found = stored(
            plant.table().assign(done=["no"] * 4 * 1 + ["yes"] + (["no"] * 4 + ["yes"]) * 5),
            COLUMNS | {"terminated": "done"},
        )
    assert found["terminated"].sum() == 6


@pytest.mark.parametrize("make", [AS_SAVED["plain"], parquet, workbook])
def test_what_cannot_fit_is_refused_before_it_is_read(make, monkeypatch):
    path = make()
    monkeypatch.setattr(files, "available_memory", lambda: 1000)
    with pytest.raises(CanterError, match=r"would take about .* 1 kB is available"):
        read_log(path, COLUMNS)


def test_it_says_what_it_inferred_and_dropped(capsys):
    plant.train(plant.table().assign(power=np.arange(30) % 3, spare=0), columns=WITH_MODE, progress=True)
    said = "".join(capsys.readouterr())
    for line in (
        "24 transitions in 6 episodes",
        r"mode: 1 category of 2, one-hot \(boost, eco\)",
        "action: 1 choice of 3",
    ):
        assert re.search(line, said)
    assert "not used: spare" in said
    assert "the last action of 6 episodes" in said


def test_a_policy_takes_a_row_by_its_names_and_answers_in_the_logs_words():
    table = plant.table(days=20)
    table["power"] = np.where(table["mode"] == "eco", "Low", "High")
    policy = canter.load(plant.train(table, "bc", 150, columns=WITH_MODE, lr=0.02).path)
    assert policy({"mode": "ECO", "price": 1, "temperature": 2}) == "Low"
    assert policy.batch(table).tolist() == table["power"].tolist()
    with pytest.raises(CanterError, match="'turbo', which was never logged"):
        policy({"mode": "turbo", "price": 1, "temperature": 2})

    numbers = canter.load(plant.train(plant.table(), columns=COLUMNS).path)
    assert numbers({"price": 1, "temperature": 4}) == numbers(np.array([4, 1])) != numbers(np.array([1, 4]))
    assert numbers({"price": 1, "temperature": np.array([4], np.float32)}) == numbers(np.array([4, 1]))


def test_text_fits_a_declared_space_only_in_a_given_order():
    table, roles = plant.table(), COLUMNS | {"action": "mode"}
    with pytest.raises(CanterError, match=r"mode holds text.*'categories'"):
        stored(table, roles, action_space=spaces.Discrete(2))
    found = stored(table, roles | {"categories": {"mode": ["eco", "boost"]}}, action_space=spaces.Discrete(2))
    assert found["action"][1:5].tolist() == (table["mode"][:4] == "boost").tolist()


def test_arrays_without_successors_keep_their_shapes():
    obs = np.arange(24, dtype=np.float32).reshape(6, 2, 2)
    arrays = {"seen": obs, "action": np.arange(6) % 2, "reward": np.ones(6), "episode": np.arange(6) // 3}
    np.savez("logs.npz", **arrays)
    found = stored("logs.npz", {"obs": "seen"})
    np.testing.assert_array_equal(found["obs/obs"], obs)
    assert found["first"].tolist() == [1, 0, 0, 1, 0, 0]


def test_a_replay_reads_as_the_steps_that_were_taken():
    settings = plant.QUIET | {"steps": 60, "num_envs": 2, "warmup_steps": 60, "env_kwargs": {"max_episode_steps": 10}}
    with pytest.warns(CanterWarning, match="without a single update"):
        run = canter.train("sac", "Pendulum-v1", **settings)
    log = read_log(run.path)
    assert sorted(log.reward.reshape(6, 10).sum(1)) == pytest.approx(sorted(run.episodes["return"]))
    (cosine, sine, speed), torque = log.columns["obs"].T, log.columns["action"][:, 0]
    assert -log.reward == pytest.approx(np.arctan2(sine, cosine) ** 2 + 0.1 * speed**2 + 0.001 * torque**2, abs=1e-4)
    assert plant.train(run.path).policy.codec == run.policy.codec
