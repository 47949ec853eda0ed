"""The pytest plugin on this machine: the guests work while the other tests run here."""

from contextlib import closing

import pytest

from tests.tools.guest.runner.run import GuestRun
from tests.tools.guest.runner.selection import guest_of

# A second pytest on this machine takes these, once a guest has left it a core.
_SIDE_FOLDERS = ("tests/bench/", "tests/controller/")


class OutsidePlugin:
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        guest_items = [item for item in session.items if guest_of(item)]
        local_items = [item for item in session.items if not guest_of(item)]
        options = session.config.option
        if (
            not guest_items
            or options.collectonly
            or (session.testsfailed and not options.continue_on_collection_errors)
        ):
            return None
        side_items = [item for item in local_items if item.nodeid.startswith(_SIDE_FOLDERS)]
        if len(side_items) == len(local_items):
            side_items = []
        local_items = [item for item in local_items if item not in side_items]
        with closing(GuestRun(session.config, guest_items, side_items)) as run:
            for item, following in zip(local_items, [*local_items[1:], None], strict=False):
                item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
                _stop_if_asked(session)
            for item in run.items:
                _replay(item, run.wait_for(item))
                _stop_if_asked(session)
        return True


def _replay(item, reports):
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def _stop_if_asked(session):
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
