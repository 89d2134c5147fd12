"""A transcript that drafters with other tokenizers read too, each in its own tokens."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping

from specrouter.kv.cache import KvCache
from specrouter.kv.transcript import Branch, Transcript
from specrouter.models.bridge import Bridge
from specrouter.models.executor import Span

_PIECES = 2  # Reserved for each token to come. The mean is barely over one.


class _Retelling:
    """One drafter's own transcript. A position is the target's, and a place is the drafter's.

    The two prompts are lined up at their ends, so the drafter's may start at a negative position.
    """

    def __init__(self, bridge: Bridge, cache: KvCache, prompt: list[int], scope: str | None):
        self.own = Transcript(cache, bridge.prompt(tuple(prompt)), scope)
        self._pieces = bridge.pieces
        self._start = len(prompt)
        self._places = [len(self.own.tokens)]  # Of each position from `_start` on.

    def place(self, position: int) -> int:
        past = position - self._start
        return self._places[past] if past >= 0 else self._places[0] + past

    def position(self, place: int) -> int:
        """The last one that does not lie beyond this place."""
        if place < self._places[0]:
            return self._start + place - self._places[0]
        return self._start + bisect_right(self._places, place) - 1

    def follow(self, tokens: list[int], committed: int) -> None:
        """Takes up the tokens that were added. After tokens are dropped, it must be called before
        any others are added."""
        del self._places[len(tokens) - self._start + 1 :]
        self.own.rollback(self._places[-1])
        for token in tokens[self._start + len(self._places) - 1 :]:
            self.own.tokens += self._pieces(token)
            self._places.append(len(self.own.tokens))
        self.own.committed = self.place(committed)


class BridgedTranscript(Transcript):
    """Callers count in the target's positions for every model. Only spans are in a model's own."""

    def __init__(
        self,
        cache: KvCache,
        tokens: list[int],
        scope: str | None,
        bridges: Mapping[str, Bridge],
        prompt_length: int,
    ) -> None:
        super().__init__(cache.only(cache.owners.keys() - bridges.keys()), tokens, scope)
        self.computed |= dict.fromkeys(bridges, 0)
        self._whole_cache = cache
        self._bridges = bridges
        self._prompt_length = prompt_length
        self._retellings: dict[str, _Retelling] = {}  # Made when needed: the first token never is.

    def surplus(self, model: str) -> int:
        """How many more tokens the model has than the target."""
        return len(self._retold(model).own.tokens) - len(self.tokens)

    def lag(self, model: str) -> int:
        if model in self._bridges:
            self._retold(model)
        return super().lag(model)

    def rollback(self, length: int) -> None:
        super().rollback(length)
        for model in self._retellings:
            self._retold(model)

    def restart_step(self) -> None:
        super().restart_step()
        self._each(Transcript.restart_step)

    def commit(self) -> None:
        super().commit()
        self._each(Transcript.commit)

    def adopt_prefix(self) -> None:
        super().adopt_prefix()
        self._each(Transcript.adopt_prefix)

    def release(self) -> None:
        super().release()
        for model in self._retellings:
            self._retold(model).own.release()
            self.computed[model] = 0
        self._retellings.clear()

    def shareable(self, model: str, computed: int) -> bytes | None:
        if model not in self._bridges:
            return super().shareable(model, computed)
        own = self._retold(model).own
        return own.shareable(model, own.computed[model])

    def room(self, models: Iterable[str]) -> int:
        names = set(models)
        rooms = [super().room(names - self._bridges.keys())]
        for model in names & self._bridges.keys():
            own = self._retold(model).own
            rooms.append(len(self.tokens) + (own.room([model]) - len(own.tokens)) // _PIECES)
        return min(rooms)

    def reserve(self, models: Iterable[str], length: int) -> bool:
        names = set(models)
        if length > self.room(names):
            return False
        for model in names & self._bridges.keys():
            own = self._retold(model).own
            own.reserve([model], len(own.tokens) + _PIECES * (length - len(self.tokens)))
        return super().reserve(names - self._bridges.keys(), length)

    def farthest(self, model: str) -> int:
        if model not in self._bridges:
            return super().farthest(model)
        retelling = self._retold(model)
        return retelling.position(retelling.own.farthest(model))

    def span(self, model: str, end: int, wanted: int) -> Span:
        if model not in self._bridges:
            return super().span(model, end, wanted)
        retelling = self._retold(model)
        own, place = retelling.own, retelling.place(end)
        if not own.reserve([model], place):
            raise MemoryError("its KV cache is full")
        return own.span(model, place, wanted and place - retelling.place(end - wanted + 1) + 1)

    def text(self, model: str) -> list[int]:
        return (
            self._retold(model).own.text(model) if model in self._bridges else super().text(model)
        )

    def token_ends(self, model: str, end: int, wanted: int) -> list[int]:
        if model not in self._bridges:
            return super().token_ends(model, end, wanted)
        places = list(map(self._retellings[model].place, range(end - wanted + 1, end + 1)))
        return [place - places[0] for place in places]

    def branch_out(self, model: str, branches: list[Branch]) -> list[Branch]:
        return [] if model in self._bridges else super().branch_out(model, branches)

    def advance(self, model: str, end: int) -> None:
        if retelling := self._retellings.get(model):
            retelling.own.advance(model, retelling.place(end))
            self.computed[model] = end
        else:
            super().advance(model, end)

    def _each(self, action: Callable[[Transcript], None]) -> None:
        for model, retelling in self._retellings.items():
            action(self._retold(model).own)
            self.computed[model] = retelling.position(retelling.own.computed[model])

    def _retold(self, model: str) -> _Retelling:
        """Up to date with the tokens."""
        if is_new := model not in self._retellings:
            cache, prompt = self._whole_cache.only([model]), self.tokens[: self._prompt_length]
            self._retellings[model] = _Retelling(self._bridges[model], cache, prompt, self.scope)
        retelling = self._retellings[model]
        retelling.follow(self.tokens, self.committed)
        if is_new:
            retelling.own.adopt_prefix()
        self.computed[model] = retelling.position(retelling.own.computed[model])
        return retelling


def open_transcript(
    cache: KvCache,
    tokens: list[int],
    scope: str | None,
    bridges: Mapping[str, Bridge],
    prompt_length: int,
) -> Transcript:
    if bridges:
        return BridgedTranscript(cache, tokens, scope, bridges, prompt_length)
    return Transcript(cache, tokens, scope)
