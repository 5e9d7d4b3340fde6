from canter.evaluation.episodes import PlayedEpisode
from canter.evaluation.evaluate import Evaluation
from canter.evaluation.self_play import over_seats


def played(**logged):
    entries = tuple(logged.items())
    return Evaluation.of([PlayedEpisode(0.0, 3, None, False, (("x", 1.0), ("o", -1.0)), entries, entries)])


def test_an_entry_of_info_may_come_up_for_only_one_seat():
    result = over_seats({"x": played(fouls=4.0), "o": played(forks=2.0)})
    assert {name: each.tolist() for name, each in result.totals.items()} == {"fouls": [2.0], "forks": [1.0]}
    assert result.info == {"fouls": 4.0, "forks": 2.0}
