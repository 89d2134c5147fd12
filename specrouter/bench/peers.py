"""Arms that are not SpecRouter: transformers in this process, and any OpenAI-compatible URL."""

import json
import os
import threading
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import psutil

from specrouter.bench.arms import Hear
from specrouter.bench.workload import Task, encoded
from specrouter.errors import EngineError, SetupError
from specrouter.models.pool import Pool
from specrouter.models.sources.source import Source

_SILENCE_S = 900  # A peer on a CPU may read a batch of long prompts for minutes.


class UrlArm:
    def __init__(self, url: str, **fields: Any) -> None:
        """`fields` go into every request."""
        self._fields = fields
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise SetupError(f"{url} is not a URL like http://127.0.0.1:8080/v1")
        self._url = url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")
        self.process: psutil.Process | None = None
        if parts.hostname in ("127.0.0.1", "localhost", "::1"):
            with suppress(psutil.Error, ValueError):
                for each in psutil.net_connections("tcp"):
                    if each.status == "LISTEN" and each.pid and each.laddr[1:] == (parts.port,):
                        self.process = psutil.Process(each.pid)

    def answer(self, task: Task, hear: Hear) -> dict[str, Any]:
        chat = not isinstance(task.prompt, str)
        body = {
            "model": self._model,
            "messages" if chat else "prompt": task.prompt,
            "max_tokens": task.max_tokens,
            "temperature": task.temperature,
            "seed": task.index,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            # llama.cpp would otherwise filter, and keep prompts that our arms compute anew.
            **{"top_k": 0, "top_p": 1, "min_p": 0, "cache_prompt": False},
            **self._fields,
        }
        usage, finished, heard = None, False, 0
        with self._open("/chat/completions" if chat else "/completions", body) as response:
            for line in response:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = json.loads(line[5:])
                if "error" in event:
                    raise EngineError(f"the peer sent an error: {event['error']}")
                usage = event.get("usage") or usage
                for choice in event.get("choices", ()):
                    delta = choice.get("delta", {})
                    if (
                        text := choice.get("text")
                        or delta.get("content")
                        or delta.get("reasoning_content")
                    ):
                        # A server that does not count as it goes is taken to send tokens singly.
                        count = max(1, usage["completion_tokens"] - heard) if usage else 1
                        heard += count
                        hear(text, count)
                    finished |= bool(choice.get("finish_reason"))
        if not (finished and usage):
            raise EngineError("the peer's stream ended without a finish reason and usage")
        return {"tokens": int(usage["completion_tokens"])}

    @cached_property
    def _model(self) -> str:
        with self._open("/models") as response:
            return str(json.load(response)["data"][0]["id"])

    def _open(self, path: str, body: object = None) -> Any:
        request = Request(self._url + path, json.dumps(body).encode() if body else None)
        request.add_header("content-type", "application/json")
        if key := os.environ.get("SPECROUTER_PEER_KEY"):
            request.add_unredirected_header("authorization", f"Bearer {key}")
        return urlopen(request, timeout=_SILENCE_S)


class TransformersArm:
    """`generate` with its defaults, one request at a time. The cheapest drafter assists."""

    def __init__(self, pool: Pool, assisted: bool) -> None:
        *drafters, target = (model.placement for model in pool.models.values())
        separate = [
            placement
            for placement in drafters
            if not (placement.spec.from_target or placement.spec.name in pool.heads)
        ]
        if assisted and not separate:
            raise SetupError("transformers-assisted needs a pool with a separate drafter")
        self.process: psutil.Process | None = None  # This one also holds the pool.
        self._pool = pool
        self._turn = threading.Lock()
        self._model, *assistants = (
            _stock(p.source, p.spec.dtype, p.device) for p in [target, *separate[:assisted]]
        )
        self._assistant = next(iter(assistants), None)

    def answer(self, task: Task, hear: Hear) -> dict[str, Any]:
        import torch

        tokenizer, answer = self._pool.tokenizer, list[int]()
        prompt = torch.tensor([encoded(task.prompt, tokenizer)], device=self._model.device)
        sampling = (
            {"temperature": task.temperature, "top_k": 0, "top_p": 1.0} if task.temperature else {}
        )

        class Streamer:
            started = False

            def put(self, tokens: Any) -> None:
                if self.started:  # The first call brings the prompt.
                    answer.extend(tokens.flatten().tolist())
                    hear("", tokens.numel())
                self.started = True

            def end(self) -> None:
                pass

        with self._turn:
            torch.manual_seed(task.index)
            self._model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                assistant_model=self._assistant,
                max_new_tokens=task.max_tokens,
                do_sample=bool(sampling),
                streamer=Streamer(),
                **sampling,
            )
        return {"text": tokenizer.decode(answer)}


@lru_cache(maxsize=2)
def _stock(source: Source, dtype: str, device: str) -> Any:

    spread = "auto" if "," in device else device
    return source.pretrained(dtype=dtype, device_map=spread)
