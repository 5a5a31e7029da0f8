"""Holds steps back while the cluster's memory is promised to others."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass
class MemoryBudget:
    """Lets steps start as long as their estimates fit in `total` together. A step may always start if it is alone.

    `each` is the memory of the smallest worker, in bytes.
    """

    total: int = 0
    each: int = 0
    _taken: int = 0
    _freed: asyncio.Event = field(default_factory=asyncio.Event)

    def resize(self, workers: list[int]) -> None:
        """`workers` has each worker's bytes, or 0 for one without a limit."""
        self.total, self.each = sum(workers) if all(workers) else sys.maxsize, min(workers, default=0)
        self._freed.set()

    @asynccontextmanager
    async def reserve(self, size: int) -> AsyncIterator[None]:
        while size and self._taken and self._taken + size > self.total:
            self._freed.clear()
            await self._freed.wait()
        self._taken += size
        try:
            yield
        finally:
            self._taken -= size
            self._freed.set()
