"""The JSON of an answer, whole or in chunks, for completions and for chat."""

import secrets
import time
from typing import Any

from specrouter.engine.request import Output, Request, Tally
from specrouter.errors import RequestError
from specrouter.models.pool import Pool
from specrouter.server.apis.openai.choices import ChatChoice, Choice, TextChoice
from specrouter.server.apis.openai.schemas import MAX_LOGPROB_ENTRIES, ChatBody, CompletionBody
from specrouter.server.apis.openai.translation import conversation_of, prompts_of


class OpenAiReply:
    """Choices are numbered prompt by prompt, in the order of `requests`."""

    def __init__(
        self, body: CompletionBody | ChatBody, model: str, requests: list[Request], pool: Pool
    ) -> None:
        self._body = body
        self._chat = isinstance(body, ChatBody)
        self._choices = _choices(body, requests, pool)
        self._outputs: list[list[Output]] = [[] for _ in requests]
        self._prompt_tokens = sum(len(request.prompt) for request in requests if not request.choice)
        self._completion_tokens = 0
        self._logprobs = 0
        self._unfinished = len(requests)
        self._tally = Tally()
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    @property
    def is_complete(self) -> bool:
        return not self._unfinished

    def add(self, index: int, output: Output) -> None:
        if not self._body.stream:
            self._outputs[index].append(output)
            self._logprobs += sum(1 + len(logprob.top) for logprob in output.logprobs)
            if self._logprobs > MAX_LOGPROB_ENTRIES:
                limit = f"an answer with over {MAX_LOGPROB_ENTRIES} logprobs must be streamed"
                raise RequestError(limit, "logprobs")
        self._completion_tokens += len(output.token_ids)
        if output.metrics:
            self._tally += output.metrics
            self._unfinished -= 1

    def whole(self) -> dict[str, Any]:
        choices = [self._choice(i, Output.join(outputs)) for i, outputs in enumerate(self._outputs)]
        return {**self._head, "choices": choices, "usage": self._usage(), **self._report()}

    def chunks(self, index: int, output: Output) -> list[dict[str, Any]]:
        """What to stream for an output. The very last chunk carries the metrics."""
        self.add(index, output)
        options = self._body.stream_options
        chunks: list[dict[str, Any]] = [{**self._head, "choices": [self._choice(index, output)]}]
        if options.include_usage or options.continuous_usage_stats:
            chunks[0]["usage"] = self._usage() if options.continuous_usage_stats else None
        if self.is_complete:
            if options.include_usage:
                chunks.append({**self._head, "choices": [], "usage": self._usage()})
            chunks[-1] |= self._report()
        return chunks

    def _choice(self, index: int, output: Output) -> dict[str, Any]:
        choice = self._choices[index]
        fields = choice.piece(output) if self._body.stream else choice.whole(output)
        if self._body.return_token_ids:
            fields["token_ids"] = output.token_ids
        if self._body.return_proposers:
            fields["proposers"] = [{"model": name, "text": text} for name, text in output.proposers]
        return {"index": index, **fields}

    def _usage(self) -> dict[str, Any]:
        usage: dict[str, Any] = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        if self._body.prediction:
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": self._tally.prediction_accepted,
                "rejected_prediction_tokens": self._tally.prediction_rejected,
            }
        return usage

    def _report(self) -> dict[str, Any]:
        return {"metrics": {"speculative_decoding": self._tally.report()}}


def _choices(body: CompletionBody | ChatBody, requests: list[Request], pool: Pool) -> list[Choice]:
    tokenizer = pool.tokenizer
    if isinstance(body, ChatBody):
        conversation = conversation_of(body, tokenizer)
        return [ChatChoice(tokenizer, r, conversation.parser(r.prompt)) for r in requests]
    choices: list[Choice] = []
    for request, prompt in zip(
        requests, (p for p in prompts_of(body) for _ in range(body.n)), strict=True
    ):
        echo = None
        if body.echo:
            echo = prompt if isinstance(prompt, str) else tokenizer.decode(request.prompt, False)
        choices.append(TextChoice(tokenizer, request, echo))
    return choices
