"""Every algorithm heeds a cost, reads sets, graphs and text, and can point to an entity."""

import functools
import json

import numpy as np
import pytest
from applied import Flagged, Tempted, Yard, shuffled
from in_c import SANITISED, InC
from outcomes import StopAt, assert_same_run, final_state, no_stray_warnings

import canter

pytestmark = [no_stray_warnings, pytest.mark.filterwarnings("ignore:All .* episodes were identical")]


@pytest.fixture
def viewer(subject):
    if subject.tabular:
        pytest.skip("a table cannot read a set")
    return subject


def train_in_yard(subject, **wishes):
    """With a pointer, where actions are discrete."""
    env = functools.partial(Yard, subject.continuous)
    given = {"capacity": Yard.CAPACITY, "entity_size": 8, "entity_rounds": 1, "steps": 96, "update_every_steps": 16}
    given |= {} if subject.continuous else {"points_to": "jobs"}
    if subject.name == "bc":
        given["teacher"] = lambda obs: np.float32([0.5]) if subject.continuous else 0
    else:
        given["cost_limit"] = 0.5
    return subject.train(env, **given | wishes)


@pytest.mark.long(but_first=True)
def test_a_limit_keeps_it_from_what_pays_best(subject):
    env = functools.partial(Tempted, subject.continuous)
    if subject.name == "bc":
        with pytest.raises(canter.CanterError, match="cost_limit"):
            subject.train(env, cost_limit=0, teacher=lambda obs: 0)
        return
    scores = [
        canter.evaluate(subject.train(env, steps=1_600, cost_limit=limit).policy, env, episodes=8) for limit in (5, 0)
    ]
    free, held = (score.totals["cost"].mean() for score in scores)
    assert free > 0.5
    assert held < 0.1


def test_a_table_refuses_a_set_with_an_algorithm_that_fits(anyone):
    if not anyone.tabular:
        pytest.skip("it reads sets")
    with pytest.raises(canter.CanterError, match=r"needs discrete observations.*dqn"):
        anyone.train(Flagged, capacity=4)


@pytest.mark.long
def test_it_learns_from_a_set(viewer):
    env = Flagged(viewer.continuous)
    taught = {"teacher": env.answer} if viewer.name == "bc" else {}
    make = functools.partial(Flagged, viewer.continuous)
    run = viewer.train(make, capacity=4, entity_size=16, steps=3_000, lr="5e-3:0", **taught)
    assert canter.evaluate(run.policy, env, episodes=40).mean > 0.8


@pytest.mark.long
def test_it_learns_to_point_among_more_than_it_was_shown(viewer):
    if viewer.continuous:
        with pytest.raises(canter.CanterError, match="Discrete"):
            viewer.train(functools.partial(Flagged, continuous=True), capacity=4, points_to="obs")
        return
    taught = {"teacher": Flagged(pointing=True).answer} if viewer.name == "bc" else {}
    make = functools.partial(Flagged, pointing=True)
    run = viewer.train(make, points_to="obs", entity_size=16, steps=3_000, lr="5e-3:0", **taught)
    assert canter.evaluate(run.policy, Flagged(pointing=True, most=8), episodes=40).mean > 0.85


@pytest.mark.long
def test_with_both_it_resumes_to_the_bit(viewer):
    train = functools.partial(train_in_yard, viewer, steps=160, memory="gru", frame_stack=2)
    assert train(out="resumed", callbacks=[StopAt(88)]).steps == 88
    assert_same_run(train(out="resumed").path, train().path)


@pytest.mark.long
def test_with_both_compiled_agrees_with_eager(viewer):
    eager, compiled = (train_in_yard(viewer, compile=each, lr=1e-3, optimizer_eps=1e-4) for each in ("off", "on"))
    assert compiled.metrics["updates"].max() > 1
    assert viewer.name == "bc" or compiled.metrics["price/cost"].max() > 0
    np.testing.assert_allclose(compiled.episodes, eager.episodes, atol=1e-3)
    expected = final_state(eager.path)
    for name, found in final_state(compiled.path).items():
        np.testing.assert_allclose(found, expected[name], rtol=2e-3, atol=5e-4, err_msg=name)


def shuffled_with_garbage(run, env):
    """The leaves of some observations in another order, with NaN for padding; and the live policy's actions."""
    generator, all_leaves, actions = np.random.default_rng(0), [], []
    for seed in range(6):
        obs, _ = env.reset(seed=seed)
        other, places = shuffled(obs, generator)
        all_leaves.append(leaves := {name: np.array(leaf) for name, leaf in run.policy.codec.encode(other).items()})
        leaves["jobs.size"][len(places) :] = leaves["roads.nodes"][len(obs["roads"].nodes) :] = np.nan
        in_order, action = (run.policy.reset() or run.policy(each) for each in (obs, other))
        points = isinstance(action, int) and len(places)
        np.testing.assert_allclose(places[action] if points else action, in_order, atol=1e-4)
        actions.append(action)
    return all_leaves, actions


@pytest.mark.long(but_first=True)
def test_order_and_garbage_change_no_action_live_or_in_c(viewer):
    all_leaves, actions = shuffled_with_garbage(run := train_in_yard(viewer), Yard(viewer.continuous))
    steps = [(True, leaves, None) for leaves in all_leaves]
    InC(canter.export(run.path, "policy.c")).assert_acts(steps, actions, "gcc", *SANITISED)


@pytest.mark.long
def test_nor_in_onnx(viewer):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = train_in_yard(viewer)
    session = onnxruntime.InferenceSession(canter.export(run.path, "policy.onnx").path)
    ports = json.loads(session.get_modelmeta().custom_metadata_map["canter"])["inputs"]
    blank = {name: np.zeros((1, *port["shape"]), port["dtype"]) for name, port in ports.items()}
    for leaves, action in zip(*shuffled_with_garbage(run, Yard(viewer.continuous)), strict=True):
        feed = {name: leaves[port["key"]][None] for name, port in ports.items() if port["role"] != "memory"}
        np.testing.assert_allclose(session.run(None, blank | feed)[0][0], action, atol=1e-4)
