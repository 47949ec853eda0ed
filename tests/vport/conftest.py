import pytest

from ovs_stt.lab import Lab
from tests.support import BOTH_DATAPATHS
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
