"""What benchmarks/speed counts and concludes. No test here depends on a real clock."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from canter.training.callbacks import Training

SPEED = Path(__file__).parents[2] / "benchmarks" / "speed"
sys.path.insert(0, str(SPEED))
try:
    import algorithms
    import limits
    import race
    import tables
    from side_process import FailedError
    from sides.canter import train
    from stopwatch import Lap, Stopwatch, TimeUpError
    from workloads import WORKLOADS
finally:
    sys.path.remove(str(SPEED))


def test_laps_are_whole_rounds_and_leave_out_the_start_up_and_the_waiting():
    now, laps = [0.0], []

    def seconds():
        for length in (5, 1):
            now[0] += 1_000  # The other sides' turns.
            yield length

    def run():
        for step in range(1, 100):
            now[0] += 50 if step == 3 else 1
            stopwatch.tick(step, lambda: [(step // 4, 10), (step // 4 + 1, 5)])  # noqa: B023

    stopwatch = Stopwatch(6, 4, seconds(), laps.append, clock=lambda: now[0])
    with pytest.raises(TimeUpError):
        run()
    assert laps == [Lap(6, 1, 15, 55), Lap(8, 2, 15, 8), Lap(4, 1, 15, 4)]


class Scripted:
    """A process whose laps are given."""

    versions = ()

    def __init__(self, *laps):
        self.lap, self.asked = iter(laps).__next__, []
        self.start_lap = self.asked.append


def test_a_rate_is_all_steps_over_all_seconds_and_the_cores_add_up():
    first = Scripted(Lap(400, 75, 7, 12), Lap(700, 175, 7, 7), Lap(100, 25, 7, 3))
    second = Scripted(Lap(400, 75, 7, 12), Lap(100, 25, 7, 4), Lap(100, 25, 7, 4))
    entrant = race.Entrant("sb3", 1, [first, second])
    entrant.warm_up()
    for seconds in (3, 6, 9):
        entrant.run_until(seconds)
    result = entrant.result(WORKLOADS["dqn-cartpole"])
    assert first.asked == second.asked == [3, 2]  # The first lap outlasted the second.
    assert (result.rate, result.start_up) == (80 + 25, 12 - 400 / 80)


def test_the_rate_of_many_seeds_is_what_a_long_study_adds_to_a_short_one(monkeypatch):
    def study(python, side, name, steps):
        return race.Whole(Lap(steps, steps // 64, 7, 20 + 32 * steps / 50_000), 0, None, ())

    monkeypatch.setattr(race, "run_whole", study)
    result = race.run_seeds("python", "32-seeds", scale=0.5)
    assert (result.rate, result.start_up) == pytest.approx((50_000, 20))


def test_unequal_work_is_refused():
    race.check_updates("sb3", WORKLOADS["ppo-cheetah"], Lap(4_096, 640, 1, 1))
    with pytest.raises(FailedError, match="639 updates in 4,096 steps, which call for 640"):
        race.check_updates("sb3", WORKLOADS["ppo-cheetah"], Lap(4_096, 639, 1, 1))
    with pytest.raises(FailedError, match="different numbers of weights"):
        race.check_parameters({"canter": 9_155, "sb3": 9_154})


def test_arithmetic_is_counted_as_by_hand():
    first_layer, forward = 2 * 4 * 64, 2 * (4 * 64 + 64 * 64 + 64 * 2)
    backward = 2 * forward - first_layer  # Observations need no gradient.
    update = 64 * (forward + forward + backward)
    assert limits.flops_per_step(WORKLOADS["dqn-cartpole"]) == forward + update / 4


def test_the_stopwatch_does_not_borrow_the_agent(monkeypatch):
    """That would take the run off its quickest path."""
    monkeypatch.setattr(Training, "agents", property(lambda _: pytest.fail("The agent was borrowed.")))
    laps, workload = [], WORKLOADS["dqn-cartpole"]
    with pytest.raises(TimeUpError):
        train(workload, 5_000, Stopwatch(120, workload.round_steps, [0], laps.append))
    assert (laps[1].steps, laps[1].updates, laps[1].parameters) == (2_000, 500, 5 * 64 + 65 * 64 + 65 * 2)


def results(**rates):
    return {side: rate and race.Result(rate, 1, 0, None, ()) for side, rate in rates.items()}


LIMIT = tables.Limit(env_seconds=4e-4, flops=6e6, matrix_rate=1e10)  # 1,000 steps a second.


@pytest.mark.parametrize(
    ("name", "rates", "ratio", "verdict"),
    [
        ("ppo-cartpole", {"canter": 700, "sb3": 50, "sbx": 100, "torchrl": 20, "rejax": 900}, "7.00", "met"),
        ("ppo-tensors", {"canter": 900, "rejax": 500}, "1.80", "**missed**"),
        ("ppo-cartpole", {"canter": 690, "sb3": 50, "sbx": 100, "torchrl": 230}, "3.00", "**missed**"),
        ("ppo-cheetah", {"canter": 710, "sb3": 50, "sbx": 355, "torchrl": 20}, "2.00", "met by the limit"),
        ("ppo-cartpole", {"canter": 600, "sb3": 50, "sbx": None, "torchrl": 20}, "12.00", "open"),
        ("ppo-cartpole", {"canter": 600, "sb3": 200}, "3.00", "**missed**"),
        ("ppo-lstm", {"canter": 900, "sb3": 450}, "2.00", "**missed**"),
    ],
)
def test_a_verdict_takes_the_fastest_of_all_peers_or_the_limit(name, rates, ratio, verdict):
    *_, shown_ratio, _, limit, share, shown_verdict = tables.rate_row(name, list(rates), results(**rates), LIMIT)
    assert (shown_ratio, limit, share, shown_verdict) == (ratio, "1,000", f"{rates['canter'] / 10:.1f}%", verdict)


@pytest.mark.parametrize(("seconds", "verdict"), [(9.9, "met"), (10, "**missed**")])
def test_a_whole_process_must_take_under_half_the_time(seconds, verdict):
    wholes = {
        side: race.Whole(Lap(1, 1, 1, each), 0, None, ()) for side, each in {"canter": seconds, "sb3": 20}.items()
    }
    assert tables.whole_row("canter", wholes)[-1] == verdict


def test_a_row_is_in_the_file_before_the_next_is_measured():
    def rows():
        yield ["1", "2"]
        assert Path("out.md").read_text() == "Caption:\n\n| a | b |\n| --- | --- |\n| 1 | 2 |\n"
        yield ["3", "4"]

    tables.Page(Path("out.md")).table("Caption:", ["a", "b"], rows())
    assert Path("out.md").read_text().endswith("| 3 | 4 |\n\n")


def test_an_algorithm_s_rate_leaves_out_a_late_compilation(monkeypatch):
    now, compiling, timing = [0.0], [0.0], algorithms.Timing(seconds=30)
    monkeypatch.setattr(algorithms, "time", SimpleNamespace(process_time=lambda: now[0]))
    engine = SimpleNamespace(compiling_seconds=lambda: compiling[0], accelerator=None)

    def run():
        for step in range(1, 1_000):
            timing.on_step(SimpleNamespace(step=step, engine=engine))
            now[0] += 0.5
            if step % 4 == 0:
                now[0] += 102 if step == 16 else 2
                compiling[0] += 100 * (step == 16)
                timing.on_update(None, {})

    with pytest.raises(TimeUpError):
        run()
    assert timing.result() == (1, False)
