"""SpecRouter as a Python library."""

import asyncio
import threading
import warnings
import weakref
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from specrouter.backends.opening import open_pool
from specrouter.backends.sharing import MakeRoom, Shared
from specrouter.engine.assembly import assemble
from specrouter.engine.control import EngineControl
from specrouter.engine.loop import Engine
from specrouter.engine.options import Options
from specrouter.engine.policy import parse_speculation
from specrouter.engine.reports import ChainReport, ProfileReport
from specrouter.engine.request import Output, Request
from specrouter.errors import SetupError, SpecRouterError
from specrouter.intake.checks import Prompt, request_and_turn
from specrouter.intake.sampling import check_defaults, sampling_defaults
from specrouter.kv.cache import KvCache
from specrouter.kv.disk.folder import Folder
from specrouter.models.pool import Pool
from specrouter.models.pool_file import PoolSpec, choose_pool, with_quantization
from specrouter.parsed_output import OutputParser, ParsedOutput
from specrouter.profiling.calibration import starting_profile, subject_of


def load_pool(
    spec: PoolSpec,
    options: Options,
    shared: Shared | None = None,
    make_room: MakeRoom | None = None,
) -> Pool:
    return open_pool(
        spec,
        backend=options.backend,
        threads=options.threads,
        instruction_set=options.instruction_set,
        max_model_len=options.max_model_len,
        kv_memory=options.kv_memory,
        kv_dtype=options.kv_dtype,
        chat_template=options.chat_template,
        memo=options.memo,
        hub_kernels=options.hub_kernels,
        shared=shared,
        make_room=make_room,
    )


def open_cache(pool: Pool, options: Options) -> KvCache:
    cache = KvCache.of(pool)
    if options.disk_cache:
        if (backend := pool.models[pool.target].executor.backend) != "native":
            raise SetupError(
                f"--disk-cache needs the native back end, but {pool.target} runs on {backend}; "
                "leave it out, or use --backend native"
            )
        from specrouter.backends.native.saving import kv_bytes

        folder = Folder(options.prefixes, options.disk_cache)
        cache.extend_to_disk(kv_bytes(pool, options.instruction_set, options.memo), folder)
    return cache


class SpecRouter:
    """A loaded pool and its engine. Calls from several threads share forward passes.

    `pool` is a shipped pool's name, a pool file or a model. `options` are the fields of `Options`.
    `shared` and `make_room` are for a server of several pools.
    """

    def __init__(
        self,
        pool: str | Path | PoolSpec | None = None,
        *,
        target: str | Path | None = None,
        drafts: Sequence[str | Path] = (),
        quantization: str | None = None,
        shared: Shared | None = None,
        make_room: MakeRoom | None = None,
        **options: Any,
    ) -> None:
        self.options = Options(**options)
        check_defaults(self.options)
        drafts = [drafts] if isinstance(drafts, str) else drafts
        if not isinstance(pool, PoolSpec):
            pool = choose_pool(
                pool, None if target is None else str(target), list(map(str, drafts))
            )
        shared = shared or Shared()
        spec = with_quantization(pool, quantization)
        self.pool = load_pool(spec, self.options, shared, make_room)
        self.defaults = sampling_defaults(self.pool, self.options)
        subject = ascii((spec.name, subject_of(self.pool)))
        profile = shared.profiles[subject] = shared.profiles.get(subject) or starting_profile(
            self.pool,
            self.options.stored("profiles", spec.name),
            self.options.profile,
            self.options.memo,
        )
        cache = open_cache(self.pool, self.options)
        self.engine = Engine(assemble(self.pool, cache, profile, self.options))
        self._closer = weakref.finalize(self, self.engine.close)

    def generate(self, prompt: Prompt, **settings: Any) -> ParsedOutput:
        """The whole answer. `settings` are named as in the HTTP API."""
        return ParsedOutput.join(self.stream(prompt, **settings))

    def stream(self, prompt: Prompt, **settings: Any) -> Generator[ParsedOutput, None, None]:
        """The answer, a step at a time. Closing the iterator cancels the rest."""
        request, parser = self._prepare(prompt, settings)
        for warning in request.warnings:
            warnings.warn(warning, stacklevel=2)
        return self._outputs(request, parser)

    async def agenerate(self, prompt: Prompt, **settings: Any) -> ParsedOutput:
        """As `generate`. Cancelling its task cancels the request."""
        async with aclosing(self.astream(prompt, **settings)) as pieces:
            return ParsedOutput.join([piece async for piece in pieces])

    async def astream(self, prompt: Prompt, **settings: Any) -> AsyncGenerator[ParsedOutput, None]:
        """As `stream`, but nothing is checked or begun until the first piece is asked for."""
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        try:
            request, parser = await asyncio.to_thread(self._prepare, prompt, settings, abandoned)
        finally:
            abandoned.set()
        for warning in request.warnings:
            warnings.warn(warning, stacklevel=2)
        outputs: asyncio.Queue[Output | SpecRouterError] = asyncio.Queue()

        def deliver(output: Output | SpecRouterError) -> None:
            with suppress(RuntimeError):  # The loop is closed, which must not harm the engine.
                loop.call_soon_threadsafe(outputs.put_nowait, output)

        self.engine.submit({request: deliver})
        try:
            while True:
                output = await outputs.get()
                if isinstance(output, SpecRouterError):
                    raise output
                yield parser.parse(output)
                if output.finish_reason:
                    return
        finally:
            self.engine.cancel(request)

    def pin(self, speculation: object) -> None:
        """Pins a chain, turns speculation "off" or returns to "auto", from the next step on."""
        pin = parse_speculation(speculation, self.pool)
        self.engine.call(lambda control: control.steer(replace(control.policy, pin=pin))).result()

    def chain(self) -> ChainReport:
        """The active chain and the candidates, as `GET /admin/chain` gives them."""
        return self.engine.call(EngineControl.chain).result()

    def profile(self) -> ProfileReport:
        """Latencies and agreement, as `GET /admin/profile` gives them."""
        return self.engine.call(EngineControl.profile).result()

    def close(self) -> None:
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(
        self, prompt: Prompt, settings: dict[str, Any], abandoned: threading.Event | None = None
    ) -> tuple[Request, OutputParser]:
        request, turn = request_and_turn(
            self.pool, prompt, abandoned, defaults=self.defaults, **settings
        )
        return request, OutputParser(request, turn)

    def _outputs(
        self, request: Request, parser: OutputParser
    ) -> Generator[ParsedOutput, None, None]:
        outputs: SimpleQueue[Output | SpecRouterError] = SimpleQueue()
        self.engine.submit({request: outputs.put})
        try:
            while True:
                output = outputs.get()
                if isinstance(output, SpecRouterError):
                    raise output
                yield parser.parse(output)
                if output.finish_reason:
                    return
        finally:
            self.engine.cancel(request)
