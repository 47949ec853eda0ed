import pytest

from ovs_stt.lab import Lab
from tests.vport.ovn.deployment import Deployment


@pytest.fixture(scope="package")
def shared_deployment():
    """Starting three chassis takes long in the guest, so it is done once."""
    with Lab(hosts=3) as lab:
        yield Deployment(lab)


@pytest.fixture(scope="module", params=["stt", pytest.param("accelerated", marks=pytest.mark.optin)])
def transport(request):
    """A module's tests run with one, then with the other, since a change takes long."""
    return request.param


@pytest.fixture
def site(shared_deployment, transport):
    """The deployment, with STT on the wire by one of the ways that there are."""
    shared_deployment.use(transport)
    return shared_deployment


@pytest.fixture
def stt_site(shared_deployment):
    shared_deployment.use("stt")
    return shared_deployment
