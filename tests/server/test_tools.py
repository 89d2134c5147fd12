import json

import pytest

from specrouter import SpecRouter
from tests import tiny
from tests.server.trip_tools import MESSAGES, TOOLS


@pytest.mark.parametrize(
    ("marker", "start"),
    [
        ("<tool_call>", '<tool_call>\n{"name": "weather", "arguments": {'),
        ("ipython", '{"name": "weather", "parameters": {'),
    ],
)
def test_a_template_with_tools_renders_them_and_sets_the_format(serving, tmp_path, marker, start):
    words = tiny.tokenizer()
    words.add_tokens(["<tool_call>", "</tool_call>"])
    template = (
        f"{{# {marker} #}}{{% for t in tools or [] %}}{{{{ t.function.name }}}}{{% endfor %}}"
        + tiny.TEMPLATE
    )
    tiny.save(tiny.model(vocab_size=260), tmp_path, words)
    body = {"messages": MESSAGES, "tools": TOOLS, "tool_choice": TOOLS[0], "return_token_ids": True}
    with (
        SpecRouter(target=tmp_path, chat_template=template) as router,
        serving(router=router) as http,
    ):
        reply = http.post("/v1/chat/completions", json=body).json()
    [choice] = reply["choices"]
    assert reply["usage"]["prompt_tokens"] == 25 + len("weatherclock")
    assert words.decode(choice["token_ids"]).startswith(start)
    [call] = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]).keys() == {"city", "days"}
