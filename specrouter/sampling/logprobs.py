"""The target's log-probabilities, before temperature, penalties and filters."""

from typing import NamedTuple

from specrouter.models.arrays import log_softmax, namespace, pick, top
from specrouter.models.executor import Array

FLOOR = -9999.0  # JSON has no −inf.


class Logprob(NamedTuple):
    token: int
    value: float
    top: tuple[tuple[int, float], ...]  # The likeliest tokens and their values, in order.


def measure_logprobs(logits: Array, tokens: Array, count: int) -> list[Array]:
    """The arguments of `read_logprobs`, still on the device."""
    values = namespace(logits).clip(log_softmax(logits), FLOOR, 0)
    return [tokens, pick(values, tokens), *top(values, count)]


def read_logprobs(tokens: Array, chosen: Array, values: Array, others: Array) -> list[Logprob]:
    tops = zip(others.astype(int).tolist(), values.tolist(), strict=True)
    return [
        Logprob(int(token), float(value), tuple(zip(*best, strict=True)))
        for token, value, best in zip(tokens, chosen, tops, strict=True)
    ]
