"""Milliseconds to sample one row at a vocabulary of 152,000, from a real model's logits.

The model's own vocabulary is smaller, so its rows are filled up with draws from their own tails.
"""

import time
from statistics import fmean, median

import numpy as np
import typer

from specrouter.backends.opening import open_pool
from specrouter.intake.checks import build_request
from specrouter.models.executor import PAGE_SIZE
from specrouter.models.pool_file import choose_pool
from specrouter.sampling.draws import Chooser, Draw, draw_all, rows_of
from specrouter.sampling.noise import lucky_tokens
from specrouter.sampling.rules import SharedNoise
from specrouter.sampling.sampler import Sampler
from specrouter.sampling.settings import Sampling
from tests import tiny
from tests.sampling import plain

VOCABULARY = 152_000
QUESTIONS = ["Write a story about a lighthouse.", "Why is the sky blue?", "Write a quicksort in C."]
SETTINGS = {
    "Greedy": Sampling(0),
    "Top-k 20, top-p 0.95, at 0.6": Sampling(0.6, 20, 0.95, seed=0),
    "Top-p 0.95, at 0.6": Sampling(0.6, 0, 0.95, seed=0),
    "Top-p 0.95, at 1": Sampling(1, 0, 0.95, seed=0),
    "Min-p 0.05, at 1": Sampling(1, min_p=0.05, seed=0),
    "No filter, at 1": Sampling(1, seed=0),
}


def answers_logits(model: str, each: int) -> np.ndarray:
    """Those behind each token of the model's own answers."""
    pool, rows = open_pool(choose_pool(None, model, ()), max_model_len=512), []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        request = build_request(pool, messages, max_tokens=each, temperature=0.7, seed=0)
        [output] = tiny.Bench(pool).run(request)
        tokens = request.prompt + output.token_ids[:-1]
        pages = list(range(len(tokens) // PAGE_SIZE + 1))
        span = tiny.span(tokens, 0, len(tokens), pages, len(output.token_ids))
        rows += list(np.array(pool.models[pool.target].forward([span])))
    rng, missing = np.random.default_rng(0), max(0, VOCABULARY - len(rows[0]))
    return np.array([np.append(r, rng.choice(np.sort(r)[:-1000], missing)) for r in rows])


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", each: int = 64, rows: int = 4) -> None:
    """Passes have `rows` rows. The last column sorts each row whole and draws all of its noise."""
    logits, tokens = answers_logits(model, each), [0] * rows
    print("| Settings | Mean | Median | As a drafter, mean | With a full sort, mean |")
    for name, sampling in SETTINGS.items():
        target, drafter, full = list[float](), list[float](), list[float]()
        for first in range(0, len(logits) - rows + 1, rows):
            for times in (drafter, target):
                batch = logits[first : first + rows].copy()  # As fresh as a pass leaves them.
                lucky_tokens.cache_clear()
                chooser = Chooser(Sampler(sampling, 1, frozenset()), SharedNoise(sampling, 0))
                draw = Draw(chooser, tokens, rows_of(tokens, rows), drafting=times is drafter)
                began = time.perf_counter()
                [chosen] = draw_all([(draw, batch)], batch)
                times.append(1000 * (time.perf_counter() - began) / rows)
            began = time.perf_counter()
            expected = [
                plain.noisy(plain.scores(row, sampling, [0], 1), sampling, position).argmax()
                for position, row in enumerate(batch, 1)
            ]
            full.append(1000 * (time.perf_counter() - began) / rows)
            assert [proposal.token for proposal in chosen] == expected
        figures = fmean(target), median(target), fmean(drafter), fmean(full)
        print(f"| {name} | {' | '.join(f'{ms:.3f}' for ms in figures)} |")


if __name__ == "__main__":
    typer.run(main)
