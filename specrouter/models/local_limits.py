"""How much a request keeps for a model's layers that need only their latest positions."""

from dataclasses import dataclass

from specrouter.models.executor import PAGE_SIZE

# The most rows that one pass adds to a window. All are stored before any is attended to.
STRIDE = 256
# A state lags the committed tokens by up to a page and a half and the last step's 33 tokens, and
# the next step adds as many. That is seven pages, and a catch-up begins one more.
_REPLAYED_PAGES = 8


@dataclass(frozen=True)
class LocalLimits:
    window: int  # The widest of its layers', or 0 if they are recurrent.
    max_requests: int = 1  # How many requests can each have all that they may need.

    @property
    def quota(self) -> int:
        """The most local pages that one request holds."""
        return (self.window + STRIDE) // PAGE_SIZE + 2 if self.window else _REPLAYED_PAGES

    @property
    def pages(self) -> int:
        return self.max_requests * self.quota

    @property
    def states(self) -> int:
        """A pass reads one and writes another. Those not in use hold cached prefixes."""
        return 0 if self.window else 2 * self.max_requests

    def needs(self, pages: int) -> int:
        """The local pages to set aside for a sequence of this many pages."""
        return min(pages, self.quota) if self.window or not pages else self.quota
