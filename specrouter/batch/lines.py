"""A job's line of output: OpenAI's for one of its requests, and a flat one for a prompt."""

from typing import Any

from specrouter.batch.jobs import Job
from specrouter.errors import SpecRouterError
from specrouter.server.apis.reporting import new_id
from specrouter.server.errors import describe

Line = dict[str, Any]

_NO_ANSWER = dict.fromkeys(("text", "thinking", "finish_reason", "usage"))


def answered(job: Job, reply: dict[str, Any]) -> Line:
    if job.index is None:
        return _of_request(job, _response(200, reply), None)
    (choice,) = reply["choices"]
    message = choice.get("message") or {"content": choice["text"]}
    answer = {
        "text": message["content"],
        "thinking": message.get("reasoning"),
        "finish_reason": choice["finish_reason"],
        "usage": {name: reply["usage"][name] for name in ("prompt_tokens", "completion_tokens")},
    }
    return _of_prompt(job, answer, None)


def failed(job: Job, error: SpecRouterError) -> Line:
    status, body = describe(error)
    code = body["error"]["code"] or body["error"]["type"]
    return _with_error(job, code, str(error), _response(status, body))


def unreadable(job: Job) -> Line:
    return _with_error(job, "invalid_line", str(job.problem), None)


def _with_error(job: Job, code: str, message: str, response: dict[str, Any] | None) -> Line:
    error = {"code": code, "message": f"{job.place}: {message}"}
    if job.index is None:
        return _of_request(job, response, error)
    return _of_prompt(job, _NO_ANSWER, error)


def _response(status: int, body: dict[str, Any]) -> dict[str, Any]:
    return {"status_code": status, "request_id": new_id("req-"), "body": body}


def _of_request(job: Job, response: dict[str, Any] | None, error: dict[str, str] | None) -> Line:
    return {"custom_id": job.custom_id, "response": response, "error": error}


def _of_prompt(job: Job, answer: dict[str, Any], error: dict[str, str] | None) -> Line:
    messages = job.body.get("messages")
    prompt = messages[-1]["content"] if messages else None
    head = {"index": job.index, "custom_id": job.custom_id, "prompt": prompt}
    return {**head, **answer, "error": error}
