import pytest

from tests.engine.accelerator.hosts import End


@pytest.fixture
def ends(make_lab):
    """Two hosts, with the accelerator still off."""
    lab = make_lab(middle=True, profile="wire")
    made = []
    try:
        for host, peer in lab.hosts, lab.hosts[::-1]:
            made.append(End(host, peer))
            made[-1].lab = lab
        yield made
    finally:
        for end in made:
            end.stop()


@pytest.fixture
def accelerated(ends):
    for end in ends:
        end.accelerate()
    for end in ends:
        end.wait_for("accelerated")
    return ends
