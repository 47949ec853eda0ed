import pytest

from ovs_stt.doctor import peers, probe
from tests.doctor.helpers import doctor
from tests.support import IN_GUEST
from tests.support.commands import start_tunnel


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    """A peer in the lab answers at once, and most of these tests wait for a silent one."""
    if not IN_GUEST:
        waits = (0.1, 0.2, 0.4)
        monkeypatch.setattr(probe, "_WAITS", waits)
        monkeypatch.setattr(peers, "PROBE_SECONDS", sum(waits))


@pytest.fixture(scope="module")
def shared_tunnel(make_module_lab):
    return start_tunnel(make_module_lab())


@pytest.fixture
def tunnel(shared_tunnel):
    """For tests that mend what they break."""
    yield shared_tunnel
    assert doctor(shared_tunnel[0]) == {}
