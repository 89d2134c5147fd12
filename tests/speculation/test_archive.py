from dataclasses import replace

import pytest

from specrouter.backends.opening import open_pool
from specrouter.intake.checks import build_request
from specrouter.models.pool_file import read_pool
from specrouter.speculation.drafters.archive import Archive
from tests import tiny


def followed(archive, tokens, scope="", most=8):
    return [proposal.token for proposal in archive.follow(scope, tokens, most)]


def test_it_proposes_what_followed_most_often_and_stops_where_the_answers_do():
    archive = Archive()
    for answer in ([4, 5, 6], [4, 5, 6], [4, 7, 8, 9]):
        archive.add("", [1, 2, 3, *answer], 3)
    sure, split, last = archive.follow("", [0, 1, 2, 3], 8)
    assert [sure.token, split.token, last.token] == [4, 5, 6]
    assert sure.confidence > split.confidence
    assert [token for token, _ in split.runners_up] == [7]


def test_a_long_match_outvotes_short_ones():
    archive = Archive()
    archive.add("", [*range(20, 40), 1, 2, 3, 4], 22)
    for _ in range(3):
        archive.add("", [9, 1, 2, 3, 5], 3)
    assert followed(archive, [*range(20, 40), 1, 2, 3]) == [4]
    assert followed(archive, [8, 1, 2, 3]) == [5]


def test_a_prompt_is_matched_but_never_proposed():
    archive = Archive()
    archive.add("", [1, 2, 3, 4, 5, 6], 5)
    assert followed(archive, [1, 2, 3]) == []
    assert followed(archive, [3, 4, 5]) == [6]


def test_a_full_archive_forgets_its_oldest_answers_and_never_mixes_scopes():
    archive, answers = Archive(256), [list(range(n, n + 20)) for n in range(0, 2000, 20)]
    for index, answer in enumerate(answers):
        archive.add(f"key {index % 2}", answer, 3)
    for index, answer in enumerate(answers):
        assert followed(archive, answer[:3], f"key {1 - index % 2}") == []
        found = followed(archive, answer[:3], f"key {index % 2}", 99)
        if index != 88:  # That one is partly overwritten.
            assert found == (answer[3:] if index > 88 else [])


@pytest.mark.parametrize(
    ("first", "options", "drafted"),
    [
        ({}, {}, True),
        ({"scope": "another key"}, {}, False),
        ({"speculation": "off"}, {}, False),
        ({}, {"archive": False}, False),
        ({}, {"prefix_cache": False}, False),
    ],
)
def test_a_later_request_drafts_from_its_own_keys_answers(pool, first, options, drafted):
    bench, settings = tiny.Bench(pool, **options), {"max_tokens": 60, "seed": 1, "ignore_eos": True}
    [earlier] = bench.run(build_request(pool, "a job", **settings | first))
    chain = {"chain": ["archive", "big"], "lengths": [8]}
    [later] = bench.run(build_request(pool, "a job", speculation=chain, **settings))
    assert later.token_ids == earlier.token_ids
    assert later.metrics.report()["num_accepted_draft_tokens"] == (52 if drafted else 0)


def test_auto_takes_a_repeated_answer_from_the_archive(pool):
    bench, request = tiny.Bench(pool), build_request(pool, "a job", max_tokens=99, seed=1)
    request = replace(request, end_tokens=frozenset())
    for _ in range(3):
        [output] = bench.run(replace(request))
    assert [name for name, _ in output.proposers].count("archive") > 70


def test_a_pool_may_call_a_model_archive(folder):
    (folder / "named.toml").write_text(tiny.POOL.replace('name = "near"', 'name = "archive"'))
    pool = open_pool(read_pool(folder / "named.toml"))
    bench, chain = tiny.Bench(pool), {"chain": ["ngram", "far", "archive", "big"]}
    bench.run(build_request(pool, "a", max_tokens=20, seed=1, speculation=chain))
    assert bench.rows("archive")
