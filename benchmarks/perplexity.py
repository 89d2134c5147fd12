"""A model's perplexity on a text, scored as `llama-perplexity -c 512` scores it."""

from pathlib import Path

import numpy as np
import typer

from specrouter import SpecRouter

WINDOW = 512  # The first half of each is only context.


def main(
    model: str,
    text: Path,
    chunks: int = 8,
    instruction_set: str | None = None,
    kv_dtype: str = "auto",
) -> None:
    with SpecRouter(model, instruction_set=instruction_set, kv_dtype=kv_dtype) as router:
        tokenizer, logprobs = router.pool.tokenizer, []
        tokens, start = tokenizer.encode(text.read_text()), tokenizer.encode("")
        for first in range(0, chunks * WINDOW, WINDOW):
            window = start + tokens[first + len(start) : first + WINDOW]
            scored = router.generate(window, max_tokens=0, prompt_logprobs=0).prompt_logprobs
            logprobs += [logprob.value for logprob in scored[WINDOW // 2 :]]
    print(f"{np.exp(-np.mean(logprobs)):.4f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    typer.run(main)
