"""How whoever runs a job follows it, and keeps its checkpoints."""

from collections.abc import Mapping
from typing import Any


class Observer:
    """Does nothing; override what you need. Methods are called on the client's event loop."""

    def progress(self, program: str, values: Mapping[str, Any]) -> None:
        """The program's `watch` values, after each burst."""

    def ran(
        self, program: str, workers: tuple[str, ...], start: float, stop: float, seconds: Mapping[str, float]
    ) -> None:
        """A program ended: where and when it ran, by `time.time`, and the time under each phase's label."""

    def worked(self, device: str, threads: int, workers: int, seconds: float) -> None:
        """What that program took: so many workers of this kind, each for this long."""

    def checkpoint_due(self) -> bool:
        """Whether the job should pause and offer its state. Asked before each burst."""
        return False

    async def save(self, state: Mapping[str, Any]) -> None:
        """Keep the job's state. Called only while a checkpoint is due."""

    async def load(self) -> Mapping[str, Any] | None:
        """The state that was last kept."""
        return None
