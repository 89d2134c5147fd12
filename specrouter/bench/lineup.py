"""Makes the arms that the command line names."""

from collections.abc import Sequence
from typing import Any

from specrouter.bench.arms import Arm, OwnArm
from specrouter.bench.peers import TransformersArm, UrlArm
from specrouter.engine.policy import parse_speculation
from specrouter.errors import RequestError, SetupError
from specrouter.library import SpecRouter


def arms_named(names: Sequence[str], router: SpecRouter) -> dict[str, Arm]:
    pool, arms = router.pool, dict[str, Arm]()
    drafters = [name for name in pool.models if name != pool.target]
    for name in names:
        label, _, url = name.partition("=")
        if url or "://" in name:
            arms[label] = UrlArm(url or name)
        elif name in ("off", "auto"):
            arms[name] = OwnArm(router, name)
        elif name in ("transformers", "transformers-assisted"):
            arms[name] = TransformersArm(pool, assisted=name != "transformers")
        elif name == "fixed":
            arms |= arms_named(
                [f"{[*drafters, 'ngram'][0]}:{length}" for length in (3, 5, 7)], router
            )
        elif name == "chains":
            chains = router.engine.call(lambda control: control.planner.chains).result()
            arms |= arms_named([",".join(chain[:-1]) for chain in chains], router)
        else:
            arms[name] = OwnArm(router, _chain(name, router))
    return arms


def _chain(name: str, router: SpecRouter) -> dict[str, Any]:
    levels = [level.partition(":") for level in name.split(",")]
    try:
        lengths = [int(length) for _, _, length in levels if length] or None
        speculation = {
            "chain": [*(model for model, _, _ in levels), router.pool.target],
            "lengths": lengths,
        }
        parse_speculation(speculation, router.pool)
    except (RequestError, ValueError) as error:
        raise SetupError(
            f"--arm {name} is not off, auto, fixed, chains, transformers, transformers-assisted, "
            f"NAME=URL or drafters such as 135m:5: {error}"
        ) from error
    return speculation
