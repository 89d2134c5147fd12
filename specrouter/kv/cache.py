"""The KV memory of a pool of models."""

from collections.abc import Mapping

from specrouter.kv.near import NearPool
from specrouter.kv.pages import PagePool
from specrouter.models.bound import Bound


class KvCache:
    """Pools of pages, by the model that owns them. A drafter made from the target owns none."""

    def __init__(
        self, owners: Mapping[str, str], pages: int, bounds: Mapping[str, Bound] | None = None
    ) -> None:
        self.owners = dict(owners)
        self.pools = {owner: PagePool(pages) for owner in owners.values()}
        self.near = {owner: NearPool(bound) for owner, bound in (bounds or {}).items()}
