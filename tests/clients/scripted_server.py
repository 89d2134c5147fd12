"""`specrouter serve`, with a model that says what a test has written down for it.

Run it as `python -m tests.clients.scripted_server FOLDER [OPTION...]`. Each request that offers
tools takes the next text in the folder's `answers.json`, or else the last one again, and adds a
line to its `prompts.jsonl`.
"""

import json
import sys
from pathlib import Path

from specrouter.cli.app import main
from specrouter.engine.loop import Engine
from specrouter.intake.grammars import Shape
from specrouter.server.apis.service import Order

FOLDER = Path(sys.argv[1])
ASIDE = "Hm.\n</think>\n\nA short text."  # For a request with no tools, such as one for a title.

prompts = {}  # The text of each scripted one, by its request's name.
real_request, real_submit = Order.request, Engine.submit


def request(order, turn, shapes=(), **more):
    path, answer = FOLDER / "answers.json", ASIDE
    if turn.calling.functions:
        answer, *rest = json.loads(path.read_text())
        path.write_text(json.dumps(rest or [answer]))
        prompts[order.name] = turn.tokenizer.decode(turn.prompt, False)
    return real_request(order, turn, [Shape("guided_choice", "choice", [answer])], **more)


def recording(request, listener):
    def listen(output):
        if text := prompts.pop(request.name, None):
            line = {"text": text, "tokens": len(request.prompt), "cached": output.cached_tokens}
            with (FOLDER / "prompts.jsonl").open("a") as file:
                print(json.dumps(line), file=file)
        listener(output)

    return listen


def submit(engine, listeners):
    real_submit(engine, {each: recording(each, listener) for each, listener in listeners.items()})


if __name__ == "__main__":
    Order.request, Engine.submit = request, submit
    sys.argv[1:2] = ["serve", str(FOLDER / "model")]
    main()
