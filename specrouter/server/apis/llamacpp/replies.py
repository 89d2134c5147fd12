"""The JSON of an answer at `/completion` or `/infill`, whole or in chunks."""

from specrouter.engine.request import Output, Request
from specrouter.server.apis.llamacpp.schemas import LlamaCppBody
from specrouter.server.apis.reporting import report
from specrouter.server.dialects import Json


class LlamaCppReply:
    def __init__(self, body: LlamaCppBody, model: str, request: Request) -> None:
        self._model = model
        self._request = request
        self._outputs: list[Output] = []
        asked = {"samplers": body.samplers, "n_indent": body.n_indent}
        asked |= {"t_max_predict_ms": body.t_max_predict_ms > 0}
        self._warnings = [f"{name} has no effect here" for name, value in asked.items() if value]

    @property
    def is_complete(self) -> bool:
        return bool(self._outputs and self._outputs[-1].finish_reason)

    def add(self, index: int, output: Output) -> None:
        self._outputs.append(output)

    def whole(self) -> Json:
        output = Output.join(self._outputs)
        assert output.metrics
        stopped = "word" if output.stop_string else "eos"
        return {
            **_piece(output),
            "model": self._model,
            "stop_type": "limit" if output.finish_reason == "length" else stopped,
            "stopping_word": output.stop_string or "",
            "tokens_predicted": len(output.token_ids),
            "tokens_evaluated": len(self._request.prompt),
            "tokens_cached": output.cached_tokens,
            "truncated": False,
            **report(output.metrics, [*self._request.warnings, *self._warnings]),
        }

    def chunks(self, index: int, output: Output) -> list[Json]:
        """As in llama.cpp, the last has no text of its own."""
        self.add(index, output)
        last = [self.whole() | {"content": "", "tokens": []}] if self.is_complete else []
        return [_piece(output) | {"stop": False}, *last]

    def keep_alive(self) -> list[Json]:
        return []


def _piece(output: Output) -> Json:
    return {"content": output.text, "tokens": output.token_ids, "stop": True}
