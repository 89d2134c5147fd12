"""The JSON of an answer, whole or in chunks, for completions and for chat."""

import time
from typing import Any

from specrouter.engine.request import Output, Request, Tally
from specrouter.errors import RequestError
from specrouter.server.apis.openai.choices import Choice
from specrouter.server.apis.openai.schemas import MAX_LOGPROB_ENTRIES, ChatBody, CompletionBody
from specrouter.server.apis.reporting import new_id, report


class OpenAiReply:
    """Choices are numbered prompt by prompt, in the order of `requests`."""

    def __init__(
        self,
        body: CompletionBody | ChatBody,
        model: str,
        requests: list[Request],
        choices: list[Choice],
    ) -> None:
        self._body = body
        self._chat = isinstance(body, ChatBody)
        self._choices = choices
        self._requests = requests
        self._outputs: list[list[Output]] = [[] for _ in requests]
        self._prompt_tokens = sum(len(request.prompt) for request in requests if not request.choice)
        self._cached_tokens = 0
        self._completion_tokens = 0
        self._logprobs = 0
        self._unfinished = len(requests)
        self._tally = Tally()
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": new_id("chatcmpl-" if self._chat else "cmpl-"),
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
        self._cached_tokens += 0 if self._requests[index].choice else output.cached_tokens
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

    def keep_alive(self) -> list[dict[str, Any]]:
        """None: benchmarks would take an empty chunk for the first token."""
        return []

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
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        if self._body.prediction:
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": self._tally.prediction_accepted,
                "rejected_prediction_tokens": self._tally.prediction_rejected,
            }
        return usage

    def _report(self) -> dict[str, Any]:
        return report(self._tally, self._requests[0].warnings)
