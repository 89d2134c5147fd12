from specrouter.speculation.drafters.lookup import Lookup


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
