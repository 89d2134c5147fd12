from dataclasses import replace

from specrouter.intake.checks import build_request
from specrouter.speculation.drafters.lookup import Lookup
from tests import tiny


def proposed(lookup, tokens, most=4, committed=None):
    return [p.token for p in lookup.propose(tokens, committed or len(tokens), most)]


def test_it_continues_the_longest_match_rather_than_the_latest():
    assert proposed(Lookup(), [1, 2, 3, 4, 10, 11, 9, 2, 3, 4, 20, 21, 1, 2, 3, 4], 2) == [10, 11]


def test_it_proposes_nothing_for_new_text():
    assert proposed(Lookup(), [1, 2, 3]) == []


def test_a_short_cycle_is_repeated():
    assert proposed(Lookup(), [9, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]


def test_tentative_tokens_are_never_remembered():
    lookup = Lookup()
    assert proposed(lookup, [1, 2, 7, 8, 1], 2, committed=2) == [2, 7]
    assert proposed(lookup, [1, 2, 3, 4, 7]) == []


def test_a_prediction_matches_from_its_start_and_is_found_again_after_a_change():
    lookup = Lookup.of_prediction([1, 2], list(range(10, 20)))
    assert proposed(lookup, [1, 2]) == [10, 11, 12, 13]
    assert proposed(lookup, [1, 2, 10, 11, 99]) == []
    assert proposed(lookup, [1, 2, 10, 11, 99, 16]) == [17, 18, 19]


def test_a_copy_stops_before_an_end_token(pool):
    settings = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}
    [plain] = tiny.Bench(pool).run(build_request(pool, "a job", speculation="off", **settings))
    answer = plain.token_ids
    last = next(i for i in range(3, 20) if answer[i] not in answer[:i])
    pin, bench = {"chain": ["prediction", "big"], "lengths": [19]}, tiny.Bench(pool)
    request = build_request(
        pool, "a job", speculation=pin, stop_token_ids=[answer[last]], **settings
    )
    [output] = bench.run(replace(request, prediction=list(answer)))
    assert output.token_ids == answer[: last + 1]
    assert bench.rows("big")[1:] == [last]
