"""Fixtures and reporting for every test folder."""

import subprocess
from contextlib import ExitStack, suppress

import pytest

from ovs_stt.lab import Lab
from tests.support import IN_GUEST, released
from tests.tools.guest.runner.inside import JobPlugin, KernelLogPlugin
from tests.tools.guest.runner.outside import OutsidePlugin
from tests.tools.guest.runner.selection import SelectionPlugin, add_options

_LOG_LINES_SHOWN = 20


def pytest_addoption(parser):
    add_options(parser)


def pytest_configure(config):
    config.pluginmanager.register(SelectionPlugin())
    job_folder = config.getoption("job_folder")
    config.pluginmanager.register(JobPlugin(config, job_folder) if job_folder else OutsidePlugin())
    if IN_GUEST:
        config.pluginmanager.register(KernelLogPlugin())


def _lab_factory():
    with ExitStack() as labs:
        yield lambda *arguments, **settings: labs.enter_context(Lab(*arguments, **settings))


@pytest.fixture
def make_lab():
    """Takes Lab's arguments and gives an open lab, which is removed after the test."""
    yield from _lab_factory()


@pytest.fixture(scope="module")
def make_module_lab():
    """The same for a lab that a module's tests share."""
    yield from _lab_factory()


@pytest.fixture(scope="module", params=["netdev", pytest.param("system", marks=pytest.mark.guest)])
def datapath(request):
    """OVS's userspace datapath here, and its kernel datapath in the guest."""
    return request.param


@pytest.fixture
def released_version():
    released.build()


def pytest_collection_finish(session):
    """A guest has neither git nor a compiler. A failure here comes again in the fixture."""
    if not IN_GUEST and any("released_version" in item.fixturenames for item in session.items):
        with suppress(subprocess.CalledProcessError, OSError):
            released.build()


def _fail_if_skipped(report):
    """A skipped test has shown nothing, so it must not look like a pass."""
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"No test may be skipped. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Show the end of each host's logs with a failure, since they go with the lab."""
    report = _fail_if_skipped((yield))
    if report.failed:
        for host in (host for lab in Lab.open_labs for host in lab.hosts):
            for service in (host.daemon, host.switch.vswitchd):
                if lines := service.log().splitlines()[-_LOG_LINES_SHOWN:]:
                    report.sections.append((f"{service.name} on {host.name}", "\n".join(lines)))
    return report
