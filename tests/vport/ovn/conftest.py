import pytest

from ovs_stt.lab import Lab
from tests.vport.ovn.deployment import Deployment


@pytest.fixture(scope="package", params=["stt", pytest.param("accelerated", marks=pytest.mark.optin)])
def deployment(request):
    """Starting three chassis takes long in the guest, so it is done once for each way to STT."""
    with Lab(hosts=3) as lab:
        yield Deployment(lab, request.param)


@pytest.fixture
def site(deployment):
    """The deployment, with STT on the wire."""
    deployment.use()
    return deployment
