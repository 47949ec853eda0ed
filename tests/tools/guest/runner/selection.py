"""Which tests a run takes, and in which guest: the markers `guest`, `kernel_datapath` and `optin`."""

from pathlib import Path
from typing import NamedTuple

import pytest

from tools.guest.root import GUESTS

# A second CPU shows races, but makes the emulator slower.
_RELEASE_WITH_TWO_CPUS = "testing"


class Guest(NamedTuple):
    release: str
    cpus: int


def add_options(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked optin")
    parser.addoption("--job-folder", type=Path, help="set by the pytest that has started this one")
    parser.addoption(
        "--release",
        choices=list(GUESTS),
        default="12",
        help="the Debian release for guest tests that name none (default: 12)",
    )


def guest_of(item):
    """None for a test that runs on this machine."""
    markers = list(item.iter_markers("guest"))
    if not markers:
        return None
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    named = next((marker.args[0] for marker in markers if marker.args), item.config.getoption("release"))
    release = parameters.get("guest_release", named)
    return Guest(release, 2 if release == _RELEASE_WITH_TWO_CPUS else 1)


class SelectionPlugin:
    @pytest.fixture(scope="session")
    def guest_release(self, request):
        return request.param

    def pytest_generate_tests(self, metafunc):
        """`guest("12", "13")` makes one test for each release."""
        marker = metafunc.definition.get_closest_marker("guest")
        if marker and len(marker.args) > 1:
            metafunc.fixturenames.append("guest_release")
            ids = [f"debian-{release}" for release in marker.args]
            metafunc.parametrize("guest_release", marker.args, ids=ids, indirect=True, scope="session")

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config, items):
        for item in items:
            optional = any(marker.kwargs.get("only_if_marked") for marker in item.iter_markers("guest"))
            if optional and not item.get_closest_marker("kernel_datapath"):
                item.add_marker(pytest.mark.optin)
        if not config.getoption("full") and "optin" not in config.getoption("markexpr"):
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("optin")])
            items[:] = [item for item in items if not item.get_closest_marker("optin")]
