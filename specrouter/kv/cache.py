"""The KV memory of a pool of models."""

from collections.abc import Mapping, Sequence

from specrouter.kv.disk.folder import Folder
from specrouter.kv.disk.pages import DiskPagePool
from specrouter.kv.disk.writer import Writer
from specrouter.kv.pages import PagePool
from specrouter.kv.states.local import LocalPool
from specrouter.models.bridge import Bridge
from specrouter.models.executor import KvBytes, PageMemory
from specrouter.models.local_limits import LocalLimits
from specrouter.models.pool import Pool
from specrouter.models.turns import tokens_after_system


class KvCache:
    """Pools of pages, by the model that owns them. A drafter made from the target owns none."""

    def __init__(
        self,
        owners: Mapping[str, str],
        pages: int,
        local_limits: Mapping[str, LocalLimits] | None = None,
    ) -> None:
        """Each argument is as a `Pool` has it. The target is the last of the owners."""
        self.owners = dict(owners)
        self.pools = {owner: PagePool(pages) for owner in owners.values()}
        self.local = {owner: LocalPool(limits) for owner, limits in (local_limits or {}).items()}
        self.heads: Mapping[str, Sequence[str]] = {}
        self.bridges: Mapping[str, Bridge] = {}
        self.contexts: Mapping[str, int] = {}
        self._writer: Writer | None = None

    @classmethod
    def of(cls, pool: Pool) -> "KvCache":
        cache = cls(pool.kv_owners, pool.pages, pool.local_limits)
        cache.heads, cache.bridges = pool.heads, pool.bridges
        cache.contexts = {name: model.context for name, model in pool.models.items()}
        if (local := cache.local.get(pool.target)) and local.limits.states:
            local.after_system = tokens_after_system(pool.tokenizer)
        return cache

    def extend_to_disk(self, kv: KvBytes, folder: Folder) -> None:
        """The target's prefix cache, before any page is taken. Drafters catch up by themselves."""
        *_, target = self.owners
        self._writer = writer = Writer(folder)

        def on_disk(pool: PagePool, kind: str, *memories: PageMemory) -> PagePool:
            return DiskPagePool(pool.size, memories, f"{kv.identity} {kind}", folder, writer)

        self.pools[target] = on_disk(self.pools[target], "page", *kv.pages)
        if local := self.local.get(target):
            if local.limits.window:
                local.pages = on_disk(local.pages, "window", kv.local)
            else:
                local.states = on_disk(local.states, "state", kv.states)

    def close(self) -> None:
        """Waits until what is published is on disk."""
        if self._writer:
            self._writer.close()
