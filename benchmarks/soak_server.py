"""Runs inside the soak's server, so that tiny models speculate as real ones do, and it shows."""

import atexit
import json
import sys
import time
from collections import Counter
from typing import Any

from specrouter.engine.generation import Generation
from specrouter.models.pool import Model
from specrouter.speculation.step import Step

STEPS = "Steps that verified drafts: "
_TARGET_S = 0.003  # Added to each of the target's passes, which makes further rows nearly free.


def install(target: str) -> None:
    forward, commit, steps = Model.forward, Generation.commit, Counter[str]()

    def slow_forward(model: Model, spans: Any) -> Any:
        if model.placement.spec.name == target:
            time.sleep(_TARGET_S)
        return forward(model, spans)

    def counted_commit(generation: Generation, step: Step) -> int:
        if step.result.tree.size:
            steps.update([*step.chain[:-1], *["a tree"] * bool(step.result.tree.branches)])
        return commit(generation, step)

    Model.forward, Generation.commit = slow_forward, counted_commit
    atexit.register(lambda: print(STEPS + json.dumps(steps), file=sys.stderr))
