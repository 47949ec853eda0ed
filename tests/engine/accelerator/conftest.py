import pytest

from tests.support.overlay import accelerate, add_tunnel


def _accelerated(make, **settings):
    lab = make(**settings)
    add_tunnel(lab)
    lab.each(accelerate)
    return lab


@pytest.fixture
def lab(make_lab):
    """Two hosts with an accelerated VXLAN tunnel, and a network between them."""
    return _accelerated(make_lab, middle=True, profile="wire")


@pytest.fixture(scope="module")
def shared_lab(make_module_lab):
    return _accelerated(make_module_lab, middle=True, profile="wire")
