"""A server of several models, in this process."""

from contextlib import contextmanager
from types import SimpleNamespace

from specrouter.catalogue.catalogue import Limits
from specrouter.catalogue.listing import listed
from specrouter.engine.options import Options
from specrouter.models.pool_file import choose_pool
from specrouter.server.app import app_of
from specrouter.server.loading import on_demand
from tests.live import serve_app


@contextmanager
def serving(*models, folder=None, limits=None, access=None, **options):
    options = Options(**{"threads": 1, "kv_memory": 32 << 20} | options)
    specs = [choose_pool(model, None, ()) for model in models]
    entries = listed(specs, folder, (), options.memo, options.max_model_len)
    catalogue = on_demand(entries, options, limits or Limits())
    try:
        with serve_app(app_of(catalogue, access)) as http:
            yield SimpleNamespace(
                http=http,
                url=str(http.base_url).rstrip("/"),
                catalogue=catalogue,
                loaded=lambda: {e.name: each for e, each in catalogue.loaded.items()},
            )
    finally:
        catalogue.close()
