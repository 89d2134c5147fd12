"""An answer that models are compared on, and how they are brought up to it."""

from typing import NamedTuple

from specrouter.kv.cache import KvCache
from specrouter.kv.transcript import Transcript
from specrouter.routing.excerpts import skipped_for
from specrouter.routing.profile import Profile
from specrouter.sampling.draws import Chooser
from specrouter.sampling.rules import make_rule
from specrouter.sampling.sampler import Sampler
from specrouter.sampling.settings import Sampling
from specrouter.speculation.driver import Call, Work

_PASS_MS = 100  # About the longest that a probe's pass holds up a request that has just arrived.
_LONGEST_WINDOW = 4096  # A drafter reads no more in a probe, whose cost is so bounded.


class Specimen(NamedTuple):
    """An answer, and how its tokens were chosen."""

    tokens: list[int]  # The prompt's, and then the answer's so far.
    prompt_length: int
    sampling: Sampling
    end_tokens: frozenset[int]
    choice: int
    scope: str | None  # Of the prefix cache.

    def transcript(self, cache: KvCache, length: int) -> Transcript:
        """Of its first tokens, with whatever the cache has of them."""
        tokens = self.tokens[:length]
        transcript = Transcript(cache, tokens, self.scope, self.prompt_length)
        transcript.resume()
        return transcript

    def chooser(self, rule: str, tokens: list[int]) -> Chooser:
        """One that has come as far as these first tokens."""
        sampler = Sampler(self.sampling, self.prompt_length, self.end_tokens)
        chooser = Chooser(sampler, make_rule(rule, self.sampling, self.choice))
        chooser.commit(tokens)
        return chooser


def choose_view(transcript: Transcript, specimen: Specimen, drafter: str, context: int) -> None:
    """As much as a probe reads, with room for the rest of the specimen."""
    growth = len(specimen.tokens) - transcript.committed
    transcript.skip(drafter, skipped_for(transcript.committed, _LONGEST_WINDOW, context, growth))


def rows_in_a_pass(profile: Profile, model: str) -> int:
    return max(8, int(_PASS_MS * 32 / float(profile.pass_ms(model, 32))))


def catch_up(profile: Profile, transcript: Transcript, model: str, wanted: int = 0) -> Work[None]:
    """Computes all but the last token, in short passes."""
    while transcript.lag(model) > 1:
        end = transcript.state(model).computed + rows_in_a_pass(profile, model)
        yield Call(transcript, model, min(end, transcript.committed - 1), wanted)
