import pytest

from tests.support.overlay import accelerate, add_tunnel, set_profile_beyond_nics


def _accelerated(make):
    lab = make(middle=True)
    set_profile_beyond_nics(lab, "wire")
    add_tunnel(lab)
    lab.each(accelerate)
    return lab


@pytest.fixture
def lab(make_lab):
    """Two hosts with an accelerated VXLAN tunnel, and a network between them."""
    return _accelerated(make_lab)


@pytest.fixture(scope="module")
def shared_lab(make_module_lab):
    """The same, and its network loses nothing."""
    lab = _accelerated(make_module_lab)
    # A veth with GRO queues 256 packets and drops the rest, so TCP must have fewer under way.
    lab.each(lambda host: host.sysctl({"net.ipv4.tcp_rmem": "4096 131072 131072"}))
    return lab
