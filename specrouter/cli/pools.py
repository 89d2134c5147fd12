"""`specrouter pools`"""

from itertools import takewhile

from specrouter.files import read_text
from specrouter.models.pool_file import DEFAULT_POOL, read_pool, shipped_pools


def pools() -> None:
    """List the shipped pools."""
    paths = shipped_pools()
    width = max(map(len, paths)) + 2
    for name, path in paths.items():
        spec, lines = read_pool(path), read_text(path).split("\n")
        drafters = ", ".join(drafter.name for drafter in spec.drafters)
        default = " (the default)" * (name == DEFAULT_POOL)
        print(f"{name:{width}}{spec.target.model}, drafted by {drafters}{default}")
        for comment in takewhile(lambda line: line.startswith("#"), lines):
            print(" " * width + comment.lstrip("# "))
