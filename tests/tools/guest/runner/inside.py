"""The pytest plugin in the guest: run the chosen tests and hand their reports out."""

import json
import os
import re

import pytest

from tools.guest.machine import JOB_FOLDER_IN_GUEST

TESTS_FILE = "tests.json"
REPORTS_FILE = "reports.jsonl"
_KERNEL_COMPLAINT = re.compile("WARNING:|BUG:|hw csum failure|Tx Unit Hang")
# Debian 13's kernel says this about the first Geneve option that it copies, whoever made it.
_FALSE_ALARM = re.compile(
    r"memcpy: detected field-spanning write.* at include/net/ip_tunnels\.h:.*\s+WARNING:"
)


class InsidePlugin:
    def __init__(self, config):
        self._config = config
        self._kernel_log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(self._kernel_log, 0, os.SEEK_END)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        collected = {item.nodeid: item for item in items}
        chosen = json.loads((JOB_FOLDER_IN_GUEST / TESTS_FILE).read_text())
        items[:] = [collected[nodeid] for nodeid in chosen if nodeid in collected]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        """A test during which the kernel complained has failed, whatever it asserts."""
        report = yield
        messages = "\n".join(self._new_kernel_messages())
        if report.passed and _KERNEL_COMPLAINT.search(_FALSE_ALARM.sub("", messages)):
            report.outcome, report.longrepr = "failed", "The guest's kernel complained."
        if report.failed and messages:
            report.sections.append(("kernel log", messages))
        return report

    def pytest_runtest_logreport(self, report):
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        with (JOB_FOLDER_IN_GUEST / REPORTS_FILE).open("a") as reports:
            reports.write(json.dumps(data, default=repr) + "\n")

    def _new_kernel_messages(self):
        while True:
            try:
                record = os.read(self._kernel_log, 8192).decode(errors="replace")
            except BrokenPipeError:  # Older records were overwritten.
                continue
            except BlockingIOError:
                return
            yield record.partition(";")[2].partition("\n")[0]
