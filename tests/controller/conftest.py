import pytest

from ovs_stt.lab import Lab
from ovs_stt.lab.process import run_command
from ovs_stt.lab.tools import find_tool
from tests.controller.site import WITH_STATUS, Site
from tests.support import BOTH_DATAPATHS


@pytest.fixture(scope="package", params=BOTH_DATAPATHS)
def running_site(request):
    """Starting three hosts takes long in the guest, so it is done once for each datapath."""
    with Lab(hosts=3) as lab:
        site = Site(lab, datapath=request.param)
        site.controller.start()
        site.connect()
        yield site


@pytest.fixture
def site(running_site):
    """The shared site, with the usual file in force. Tenants that a test adds go afterwards."""
    site = running_site
    usual_tenants = site.tenants
    site.wait_until_in_sync()
    yield site
    for tenant in site.tenants:
        if tenant not in usual_tenants:
            tenant.remove()
    if not site.controller.running:
        site.controller.start()
    if site.controller.path.read_text() != WITH_STATUS:
        site.controller.reload(WITH_STATUS)


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    """Certificates as ovs-pki makes them. The impostor's is signed, but not by the switches' CA."""
    folder = tmp_path_factory.mktemp("pki")
    ovs_pki = [find_tool("ovs-pki"), f"--dir={folder}/ca", f"--log={folder}/log", "--batch"]
    run_command([*ovs_pki, "init"])
    for name, authority in [("controller", "controller"), ("switch", "switch"), ("impostor", "controller")]:
        run_command(["env", "-C", str(folder), *ovs_pki, "req+sign", name, authority])
    return folder
