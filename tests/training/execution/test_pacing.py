from canter.training.execution.pacing import Pacer


def share_with_thread(pacer, with_thread, without, periods=5_000):
    ways = []
    for _ in range(periods):
        ways.append(pacer.uses_thread)
        pacer.add_period(with_thread if ways[-1] else without)
    return sum(ways) / periods


def test_it_keeps_to_the_quicker_way_and_follows_a_change():
    pacer = Pacer()
    assert share_with_thread(pacer, 0.02, 0.01) < 0.02
    assert share_with_thread(pacer, 0.02, 0.04) > 0.98
    assert share_with_thread(pacer, 0.02, 0.015) < 0.2  # Only a further trial can show this one.
