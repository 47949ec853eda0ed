import functools
from contextlib import ExitStack

import pytest

from tests.packaging import built
from tests.packaging.debian import Debian
from tests.packaging.machines import Container, Guest, add_underlay

_debian = functools.cache(Debian)


def pytest_collection_finish(session):
    """A guest cannot build the image that its test runs."""
    for item in session.items:
        if "architecture" in item.fixturenames and not session.config.option.collectonly:
            built.image_files(item.callspec.params["architecture"])


@pytest.fixture
def machines(request, make_lab, tmp_path):
    """Two fresh hosts with Open vSwitch, and the package in /root. Takes a name like "guest-12"."""
    name, release = request.param.split("-")
    kind = {"container": Container, "guest": Guest}[name]
    underlay = add_underlay(make_lab(hosts=1))
    with ExitStack() as stack:
        hosts = [
            stack.enter_context(kind(_debian(release), underlay, number, tmp_path / f"host{number}"))
            for number in (1, 2)
        ]
        for host in hosts:
            host.wait_for_boot()
        yield hosts
