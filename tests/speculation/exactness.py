"""Random requests, and the check that speculation changes nothing in their answers."""

from hypothesis import strategies as st

from specrouter.intake.checks import build_request
from tests import tiny

DRAFTERS = ["big-int4", "far", "big-2-layers", "near", "twin"]
tokens = st.integers(0, tiny.VOCABULARY - 1)
prompts = st.builds(
    lambda part, n: part * n, st.lists(tokens, min_size=1, max_size=20), st.integers(1, 3)
)
samplings = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0, 0.3, 1, 1.7]),
        "seed": st.integers(0, 99),
        "max_tokens": st.integers(1, 40),
    },
    optional={
        "top_k": st.integers(1, 50),
        "top_p": st.floats(0.1, 1),
        "min_p": st.floats(0, 0.5),
        "presence_penalty": st.floats(-2, 2),
        "frequency_penalty": st.floats(-2, 2),
        "repetition_penalty": st.floats(0.5, 2),
        "logit_bias": st.dictionaries(tokens, st.floats(-5, 5), max_size=5),
        "min_tokens": st.integers(0, 20),
        "stop": st.lists(st.sampled_from("aeXZ09"), max_size=3),
        "stop_token_ids": st.lists(tokens, max_size=8),
        "prediction": st.text("abc ", max_size=20),
        "logprobs": st.integers(0, 3),
        "prompt_logprobs": st.integers(0, 2),
        "guided_regex": st.sampled_from(["[a-m ]{5,30}", "(ab|cd|é)+end[0-9]{3}", "x.*y"]),
    },
)


@st.composite
def speculations(draw):
    models = [name for name in DRAFTERS if draw(st.booleans())]
    chain = [*draw(st.sampled_from([[], ["ngram"], ["prediction"], ["archive"]])), *models, "big"]
    lengths = [draw(st.integers(1, 9)) for _ in chain[1:]]
    return draw(st.sampled_from([{"chain": chain, "lengths": lengths}, {"chain": chain}, "auto"]))


batches = st.lists(st.tuples(prompts, samplings, speculations()), min_size=1, max_size=4)


def assert_identical(pool, batch, bench, between_rounds=lambda: None):
    expected = [
        tiny.Bench(pool).run(build_request(pool, prompt, speculation="off", **sampling))[0]
        for prompt, sampling, _ in batch
    ]
    requests = [build_request(pool, p, speculation=choice, **s) for p, s, choice in batch]
    for request in requests:  # They join one by one, so that prompts share passes with drafts.
        bench.add(request)
        bench.scheduler.run_round()
    while bench.scheduler.queue:
        between_rounds()
        bench.scheduler.run_round()
    for request, alone in zip(requests, expected, strict=True):
        output = bench.output(request)
        assert output.token_ids == alone.token_ids, "the tokens differ"
        assert (output.text, output.finish_reason) == (alone.text, alone.finish_reason)
        assert (output.logprobs, output.prompt_logprobs) == (alone.logprobs, alone.prompt_logprobs)
    bench.assert_no_leak()
