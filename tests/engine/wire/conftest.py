import pytest

from ovs_stt.lab import Lab
from tests.engine.wire.rig import Rig, second_first
from tests.support.packets import TUNNEL4, TUNNEL6


@pytest.fixture(scope="package")
def shared_rig():
    with Lab(profile="tx-off") as lab:
        rig = Rig(lab)
        yield rig
        rig.close()


@pytest.fixture
def rig(shared_rig, request):
    """On a link with no offloads, unless the test is parametrized by `link`."""
    shared_rig.set_link(request.getfixturevalue("link") if "link" in request.fixturenames else "tx-off")
    shared_rig.forget_counts()
    return shared_rig


@pytest.fixture(params=[TUNNEL4, TUNNEL6], ids=["ipv4", "ipv6"])
def tunnel(request):
    return request.param


@pytest.fixture
def red(tunnel):
    """The device that `tunnel` leads to."""
    return f"red{tunnel.src.version}"


class Order:
    """Orders a frame's segments, and checks that the kernel alone dealt with them."""

    def __init__(self, rig, name):
        self._rig = rig
        self.swapped = name == "swapped"

    def apply(self, segments):
        return second_first(segments) if self.swapped else segments

    def receive(self, *frames, drops=0):
        """Each argument is the segments of one frame."""
        outcome = self._rig.receive([s for segments in frames for s in self.apply(segments)], drops)
        assert not outcome.slow, f"{outcome.slow} segments took the slow path"
        return outcome


@pytest.fixture(params=["in-order", "swapped"])
def order(rig, request):
    return Order(rig, request.param)
