"""What a failure in a round costs: a drafter, a request or the engine."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from specrouter.engine.generation import Generation
from specrouter.errors import EngineError, SpecRouterError, first_line, is_out_of_memory
from specrouter.kv.cache import KvCache
from specrouter.kv.transcript import Transcript
from specrouter.models.pool import Pool
from specrouter.names import Chain
from specrouter.sampling.grammar import Strained
from specrouter.speculation.driver import Call

log = logging.getLogger(__name__)

_STRIKES = 3  # Rounds in a row in which a drafter fails, after which it is not used
_PARDON_EVERY = 5000  # until the next of these rounds.


class Failures:
    def __init__(self, pool: Pool, cache: KvCache) -> None:
        self._pool = pool
        self._cache = cache
        self._strikes = Counter[str]()
        self._failed: set[str] = set()  # In this round.
        self._rounds = 0

    def is_banned(self, drafter: str) -> bool:
        return self._strikes[drafter] >= _STRIKES

    def forgive(self, chain: Chain) -> None:
        for model in chain:
            del self._strikes[model]

    def end_round(self) -> None:
        self._rounds += 1
        self._strikes.update(self._failed)
        self._failed.clear()
        if self._rounds % _PARDON_EVERY == 0:
            self._strikes.clear()

    @contextmanager
    def contained(self, generation: Generation) -> Iterator[None]:
        """For work on one request between passes. An error ends that request, and no other."""
        try:
            yield
        except Exception as error:
            if generation.finished:  # Nobody is left to tell, so the fault is the engine's.
                raise
            self._end(generation, error)

    def drop(self, generation: Generation, drafter: str, error: Exception) -> None:
        """The request goes on without the drafter."""
        log.warning("Drafter %s drops out of a request: %s", drafter, first_line(error))
        generation.failed_drafters.add(drafter)

    def recover(self, generation: Generation, call: Call | None, error: Exception) -> None:
        """A request goes on without a drafter that failed. Any other failure is its own end."""
        if isinstance(error, Strained):
            generation.transcript.restart_step()
        elif isinstance(error, SpecRouterError):
            self._end(generation, error)
        elif call and call.model != self._pool.target:
            self.drop(generation, call.model, error)
            self._failed.add(call.model)
            generation.transcript.restart_step()
        else:
            self._end(generation, error)
            self._check_target()

    @staticmethod
    def _end(generation: Generation, error: Exception) -> None:
        if not isinstance(error, SpecRouterError):
            log.error("A request failed", exc_info=error)
            error = EngineError(f"generation failed: {first_line(error)}")
        generation.fail(error)

    def _check_target(self) -> None:
        """A target that cannot even compute one token has lost its device: the engine must stop."""
        transcript, target = Transcript(self._cache, [0], None), self._pool.target
        try:
            if transcript.reserve([target], 1):
                float(self._pool.models[target].forward(transcript.target.spans(1, 1)).max())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        finally:
            transcript.release()
