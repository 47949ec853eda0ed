"""The plugins of a pytest that works for another, in a guest or beside it."""

import json
import os
import re

import pytest

TESTS_FILE = "tests.json"
REPORTS_FILE = "reports.jsonl"
_KERNEL_COMPLAINT = re.compile("WARNING:|BUG:|hw csum failure|Tx Unit Hang")
# Debian 13's kernel says this about the first Geneve option that it copies, whoever made it.
_FALSE_ALARM = re.compile(
    r"memcpy: detected field-spanning write.* at include/net/ip_tunnels\.h:.*\s+WARNING:"
)


class JobPlugin:
    """Runs the chosen tests and hands their reports out."""

    def __init__(self, config, folder):
        self._config = config
        self._folder = folder

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        collected = {item.nodeid: item for item in items}
        chosen = json.loads((self._folder / TESTS_FILE).read_text())
        items[:] = [collected[nodeid] for nodeid in chosen if nodeid in collected]

    def pytest_runtest_logreport(self, report):
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        with (self._folder / REPORTS_FILE).open("a") as reports:
            reports.write(json.dumps(data, default=repr) + "\n")


class KernelLogPlugin:
    def __init__(self):
        self._kernel_log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(self._kernel_log, 0, os.SEEK_END)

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

    def _new_kernel_messages(self):
        while True:
            try:
                record = os.read(self._kernel_log, 8192).decode(errors="replace")
            except BrokenPipeError:  # Older records were overwritten.
                continue
            except BlockingIOError:
                return
            yield record.partition(";")[2].partition("\n")[0]
