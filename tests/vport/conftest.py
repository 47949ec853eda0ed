import contextlib
import subprocess

import pytest

from ovs_stt.lab import Lab
from tests.support import BOTH_DATAPATHS, IN_GUEST, released
from tests.support.network import Network


@pytest.fixture(scope="package", params=BOTH_DATAPATHS)
def shared_network(request):
    """Starting three daemons takes long in the guest, so it is done once for each datapath."""
    with Lab(hosts=3) as lab:
        yield Network(lab, request.param)


@pytest.fixture
def network(shared_network):
    yield shared_network
    shared_network.reset()


@pytest.fixture
def released_version():
    released.build()


def pytest_collection_finish(session):
    """A guest has neither git nor a compiler. A failure here comes again in the fixture."""
    if not IN_GUEST and any("released_version" in item.fixturenames for item in session.items):
        with contextlib.suppress(subprocess.CalledProcessError, OSError):
            released.build()
