"""What the tasks that decode share: an engine, whose scheduler batches them step by step."""

from inferry.core.model import Reading, State
from inferry.engine.loop import Engine
from inferry.tasks.quota import Task


class ScheduledTask(Task):
    _engine: Engine

    @property
    def state(self) -> State:
        return State.READY if self._engine.is_open else State.STOPPED

    def readings(self) -> list[Reading]:
        return self._engine.readings()

    def close(self) -> None:
        self._engine.close()
