"""The KV memory of a pool of models."""

from collections.abc import Container, Mapping, Sequence
from copy import copy

from specrouter.kv.near import NearPool
from specrouter.kv.pages import PagePool
from specrouter.models.bound import Bound
from specrouter.models.pool import Pool


class KvCache:
    """Pools of pages, by the model that owns them. A drafter made from the target owns none."""

    def __init__(
        self,
        owners: Mapping[str, str],
        pages: int,
        bounds: Mapping[str, Bound] | None = None,
        heads: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Each argument is as a `Pool` has it."""
        self.heads = heads or {}
        self.owners = dict(owners)
        self.pools = {owner: PagePool(pages) for owner in owners.values()}
        self.near = {owner: NearPool(bound) for owner, bound in (bounds or {}).items()}

    @classmethod
    def of(cls, pool: Pool) -> "KvCache":
        return cls(pool.kv_owners, pool.pages, pool.bounds, pool.heads)

    def only(self, models: Container[str]) -> "KvCache":
        """The same pools, of these models alone."""
        part = copy(self)
        part.owners = {name: owner for name, owner in self.owners.items() if name in models}
        part.pools = {name: pool for name, pool in self.pools.items() if name in models}
        part.near = {name: pool for name, pool in self.near.items() if name in models}
        return part
