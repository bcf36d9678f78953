"""Counts each principal's turns and model tokens, by month and model."""

import time

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, select

from plugbox.agents.events import Usage
from plugbox.worker.store.database import Database
from plugbox.worker.store.tables import usage


class MonthlyUsage(Struct, frozen=True):
    """One model's use in a UTC month, such as `2027-01`. The input excludes the provider's cache reads and writes."""

    month: str
    model: str
    turns: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens + self.cache_read_tokens + self.cache_write_tokens


def this_month() -> str:
    return time.strftime("%Y-%m", time.gmtime())


def add_usage(connection: Connection, principal: str, model: str, used: Usage) -> None:
    """Count one turn that has ended."""
    key = {"principal": principal, "month": this_month(), "model": model[:200]}
    # A model at a caller's own URL can report any number.
    counts = {"turns": 1} | {name: min(max(count, 0), 1 << 40) for name, count in asdict(used).items()}
    update = usage.update().filter_by(**key).values({name: usage.c[name] + count for name, count in counts.items()})
    if not connection.execute(update).rowcount:
        connection.execute(usage.insert(), key | counts)


async def read_usage(database: Database, principal: str) -> list[MonthlyUsage]:
    """Oldest first."""
    query = select(*(usage.c[name] for name in MonthlyUsage.__struct_fields__)).where(usage.c.principal == principal)
    return [MonthlyUsage(**row._asdict()) for row in await database.rows(query.order_by(usage.c.month, usage.c.model))]
