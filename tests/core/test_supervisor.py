import pytest

from inferry.core import supervisor as module
from inferry.core.model import State
from inferry.core.supervisor import Supervisor


@pytest.fixture(autouse=True)
def _stopped_clock(monkeypatch):
    monkeypatch.setattr(module, "monotonic", lambda: 100.0)


def test_the_pause_doubles_up_to_a_limit_and_a_good_start_resets_it():
    supervisor, delays = Supervisor("m"), []
    for _ in range(9):
        supervisor.failed_to_start(OSError())
        delays.append(supervisor.delay())
    assert delays == [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
    supervisor.started()
    assert (supervisor.delay(), supervisor.error) == (0, None)
    supervisor.failed_to_start(OSError())
    assert supervisor.delay() == 0.25


@pytest.mark.parametrize(("has_run", "delay"), [(True, 0), (False, 0.25)])
def test_a_lost_worker_is_replaced_at_once_unless_it_never_had_work(has_run, delay, caplog):
    seen = []
    supervisor = Supervisor("m", lambda: seen.append(supervisor.state))
    supervisor.started()
    supervisor.has_run = has_run
    supervisor.lost("exited with status 3")
    assert (seen, supervisor.delay()) == ([State.READY, State.LOADING], delay)
    assert "The worker of 'm' exited with status 3." in caplog.text
