import subprocess

import pytest

from rankstack import UserError
from rankstack.distributed import cluster
from tests.support.commands import COMMAND, free_address


@pytest.fixture
def joined(tmp_path):
    """The other machine of a cluster of two, and its process."""
    address, both = free_address(), cluster.Cluster()
    both.open(address, 2, tmp_path / "cache" / "unfinished")
    with subprocess.Popen([*COMMAND, "join", address], stderr=subprocess.PIPE, text=True) as process:
        yield both.call_up()[0], process, address
        process.kill()
    both.close()
    assert not list((tmp_path / "cache" / "unfinished").iterdir())


def test_a_machine_returns_and_raises_and_one_too_many_or_with_another_cache_is_refused(joined, tmp_path):
    machine, process, address = joined
    machine.start(divmod, 7, 2)
    assert machine.result() == (3, 1)
    for cache, message in [("cache", "has all its machines"), ("other", "is not the run's cache")]:
        with pytest.raises(UserError, match=message):
            next(cluster.serve(address, tmp_path / cache / "unfinished"))
    machine.start(divmod, 7, 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        machine.result()
    assert process.wait(timeout=60) == 2


def test_a_busy_machine_is_waited_for_and_a_dead_one_is_not(joined, monkeypatch):
    machine, process, _ = joined
    monkeypatch.setattr(cluster, "SILENT_SECONDS", 4)
    machine.start(exec, "import time; time.sleep(5)")
    assert machine.result() is None
    process.kill()
    process.wait()
    machine.start(divmod, 7, 2)
    with pytest.raises(UserError, match="machine 1 no longer answers"):
        machine.result()
