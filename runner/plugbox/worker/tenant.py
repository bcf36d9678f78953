"""One principal's part of the worker. Routes reach sessions, packages and harnesses only through it."""

import asyncio
import math
import os
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from msgspec.structs import replace

from plugbox.agents import catalogue
from plugbox.agents.model import PROVIDERS, Model, resolve
from plugbox.errors import InvalidInput, QuotaExhausted, RateLimited
from plugbox.sessions.records import check_id
from plugbox.sessions.runner import Runner
from plugbox.sessions.session import Session
from plugbox.sessions.turns.options import TurnOptions
from plugbox.worker.configurations import Configurations, Effective
from plugbox.worker.harnesses import Harnesses
from plugbox.worker.packages import Packages
from plugbox.worker.principals import Principal
from plugbox.worker.recorder import Extras, Recorder
from plugbox.worker.session_rows import SessionRows
from plugbox.worker.transcript import Transcript
from plugbox.worker.usage import read_usage, this_month


def session_id_of(principal: str, name: str) -> str:
    """The runner's id for a session that the principal calls `name`. No name leads to another's session."""
    if "@" in name:
        raise InvalidInput("A session id has no `@`.", param="session")
    return check_id(f"{name}@{principal}" if principal else name)


class Tenant:
    """A principal's sessions, packages and harnesses, and the limits on them."""

    def __init__(self, principal: Principal, runner: Runner, rows: SessionRows, turns: Recorder) -> None:
        self.principal, self.name = principal, principal.name
        self.runner, self.settings, self.rows, self.turns = runner, runner.settings, rows, turns
        self.database = rows.database
        self.store = Packages(self.settings, self.database, self.name)
        self.harnesses = Harnesses(self.database, self.name, self.settings, self.store)
        self.configurations = Configurations(rows, self.harnesses, self.settings.limits, self.store)
        self._making: Counter[str] = Counter()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        #: A leaky bucket: how many requests it holds, and when that was so.
        self._requests, self._counted = 0.0, 0.0

    def id_of(self, name: str) -> str:
        return session_id_of(self.name, name)

    def lock(self, name: str) -> asyncio.Lock:
        """The lock under which the object of that id is looked for and made."""
        return self._locks.setdefault(name, asyncio.Lock())

    def count_request(self) -> None:
        """Raises `RateLimited`. A minute's requests may come at once."""
        if limit := self.principal.requests_per_minute:
            now = time.monotonic()
            self._requests, self._counted = max(min(self._requests, limit) - (now - self._counted) * limit / 60, 0), now
            if (excess := self._requests + 1 - limit) > 0:
                wait = math.ceil(excess * 60_000 / limit)
                raise RateLimited(f"This token may make {limit} requests a minute.", retry_after_ms=wait)
            self._requests += 1

    async def session(self, name: str) -> Session:
        """A session that exists, with the configuration that it was last given here."""
        session = await self.runner.get(self.id_of(name))
        await self.configurations.recall(session)
        return session

    async def turn(self, name: str, turn_id: str) -> Transcript:
        return await self.turns.get(self.id_of(name), turn_id)

    @asynccontextmanager
    async def making(self, name: str) -> AsyncIterator[Session]:
        """As `session`, for a block that makes the session if it is new. Raises `QuotaExhausted`."""
        session = self.runner.session(session_id := self.id_of(name))
        self._making[session_id] += 1
        is_first = self._making[session_id] == 1
        try:
            if self.database.shared:
                async with self.lock(session_id):
                    if is_first and not session.running:
                        await self._clear_leftovers(session)
            if (limit := self.principal.max_sessions) is not None and not session.running:
                await self._check_room(session_id, limit)
            await self.configurations.recall(session)
            yield session
        finally:
            self._making -= Counter([session_id])

    async def _clear_leftovers(self, session: Session) -> None:
        """A new session must not get the rows of an earlier one that a command removed without this database."""
        if not await self.runner.registry.find(session.id):
            await self.rows.delete(session.id)

    async def _check_room(self, session_id: str, limit: int) -> None:
        if not await self.runner.registry.find(session_id):
            earlier = list(self._making)[: list(self._making).index(session_id)]
            if len({*earlier, *(it.id for it in await self.runner.sessions(self.name))} - {session_id}) >= limit:
                raise QuotaExhausted(f"This token may keep {limit} sessions; delete one first.", max_sessions=limit)

    def model_keys(self) -> dict[str, str]:
        """The variables from which its turns take a model's key and URL."""
        if not (own := self.principal.model_keys):
            return dict(os.environ)
        urls = {it.url_variable for it in PROVIDERS.values() if it.key_variable in own}
        return {name: os.environ[name] for name in urls if name in os.environ} | own

    async def start_turn(
        self,
        session: Session,
        turn_id: str,
        prompt: str,
        options: TurnOptions,
        effective: Effective | None = None,
        extras: Extras | None = None,
    ) -> tuple[Transcript, bool]:
        """As `Recorder.start`, within the principal's limits and with its model key. `effective` is stored."""
        if (most := self.principal.tokens_per_month) is not None:
            used = sum(it.tokens for it in await read_usage(self.database, self.name) if it.month == this_month())
            if used >= most:
                raise QuotaExhausted(f"This token has used its {most} model tokens of this month.", used=used)
        options = options | {"model": self._with_key(options)}
        limit = self.principal.max_running_turns
        if limit is not None and not self.turns.running_in(session.id) and self.turns.running_for(self.name) >= limit:
            raise RateLimited(f"This token may run {limit} turns at once; wait for one to end.", retry_after_ms=1000)
        if not effective:
            return await self.turns.start(session, turn_id, prompt, options, extras)
        async with self.configurations.applying(session, effective) as composition:
            return await self.turns.start(session, turn_id, prompt, options | {"configuration": composition}, extras)

    def _with_key(self, options: TurnOptions) -> Model:
        model = choice if isinstance(choice := options.get("model"), Model) else Model(choice)
        if not self.principal.model_keys or model.key or model.base_url:
            return model
        upstream = resolve(model, catalogue.find(options["agent"]).apis, self.model_keys())
        return replace(model, api=upstream.api, key=upstream.key)
