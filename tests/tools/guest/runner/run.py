"""The tests that run in the background, in guests or in a second pytest: two of these at a time."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ovs_stt.errors import SttError
from tests.tools.guest.runner.inside import REPORTS_FILE, TESTS_FILE
from tests.tools.guest.runner.selection import guest_of
from tools.guest.machine import JOB_FOLDER_IN_GUEST, Machine
from tools.guest.root import Root

# The tests on this machine mostly wait, so two cores have room for two guests beside them.
_GUESTS_AT_ONCE = 2
_TEST_TIMEOUT = 900
# pytest's own timeout comes first, unless the kernel hangs.
_LONGEST_SILENCE = _TEST_TIMEOUT + 120
# One boot uses one core, so a release with many tests gets several.
_TESTS_PER_BOOT = 45


def _batches(items):
    """The tests of a folder stay together, since they share their labs."""
    batches = [[]]
    for _, of_folder in itertools.groupby(items, lambda item: item.path.parent):
        if len(batches[-1]) >= _TESTS_PER_BOOT:
            batches.append([])
        batches[-1] += of_folder
    return batches


class _SideProcess:
    """Stands in for a Machine, for tests that run on this one.

    Unlike the lab's Process it stays in our session, so that Ctrl-C reaches it too.
    """

    def __init__(self, command, folder):
        self._output = folder / "output.log"
        with self._output.open("w") as output:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    @property
    def running(self):
        return self._process.poll() is None

    def last_words(self):
        return self._output.read_text()[-4000:]

    def stop(self):
        self._process.terminate()
        self._process.wait()


class GuestRun:
    """`side_items` need no guest. They run in the first place that no guest wants."""

    def __init__(self, config, guest_items, side_items):
        self._config = config
        guest_items = sorted(guest_items, key=guest_of)
        self.items = guest_items + side_items
        self._reports = {item.nodeid: [] for item in self.items}
        self._finished = {item.nodeid: threading.Event() for item in self.items}
        self._closing = threading.Event()
        self._pool = ThreadPoolExecutor(_GUESTS_AT_ONCE, "guest")
        for guest, its_items in itertools.groupby(guest_items, guest_of):
            for batch in _batches(its_items):
                self._pool.submit(self._work, guest, batch)
        self._pool.submit(self._work, None, side_items)

    def wait_for(self, item):
        """The test's reports."""
        self._finished[item.nodeid].wait()
        return self._reports[item.nodeid]

    def close(self):
        self._closing.set()
        self._pool.shutdown()

    def _work(self, guest, items):
        while (batch := self._unfinished(items)) and not self._closing.is_set():
            try:
                with tempfile.TemporaryDirectory(prefix="stt-guest-") as folder:
                    self._run_batch(guest, batch, Path(folder))
            except Exception as error:  # Otherwise the main thread would wait for ever.
                reason = error if isinstance(error, SttError) else traceback.format_exc()
                self._fail(self._unfinished(batch), f"The guest cannot start: {reason}")

    def _run_batch(self, guest, items, folder):
        (folder / TESTS_FILE).write_text(json.dumps([item.nodeid for item in items]))
        (folder / REPORTS_FILE).touch()
        if guest:
            machine = self._boot(guest, items, folder)
        else:
            machine = _SideProcess([*self._pytest(items), f"--job-folder={folder}"], folder)
        try:
            cause = self._collect_reports(machine, items, folder / REPORTS_FILE)
        finally:
            machine.stop()
        # A test that brings the kernel down must not take the later ones with it: they get a new boot.
        began_testing = any(self._reports[item.nodeid] for item in items)
        victims = self._unfinished(items)[: 1 if began_testing else None]
        worker = "guest" if guest else "second pytest"
        self._fail(victims, f"The {worker} {cause} before this test did.\n{machine.last_words()}")

    def _pytest(self, items):
        return [
            *(sys.executable, "-m", "pytest", "--full", "--continue-on-collection-errors", "-q"),
            *(f"--rootdir={self._config.rootpath}", f"--tb={self._config.option.tbstyle}"),
            *sorted({str(item.path) for item in items}),
        ]

    def _boot(self, guest, items, folder):
        root = Root(guest.release)
        plugins = ("-p", "pytest_timeout", "-p", "no:cacheprovider")
        command = [*self._pytest(items), *plugins, f"--timeout={_TEST_TIMEOUT}"]
        passed_on = ("OVS_STT_", "PYTHONPATH")
        environment = {name: value for name, value in os.environ.items() if name.startswith(passed_on)}
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        root.compile_bytecode()
        # The same for pytest and the tests.
        warm_up = root.command([*command, "--collect-only"], environment)
        subprocess.run(warm_up, capture_output=True, check=False)
        cpus = int(os.environ.get("OVS_STT_GUEST_CPUS", guest.cpus))
        return Machine(
            root, folder, [*command, f"--job-folder={JOB_FOLDER_IN_GUEST}"], environment, cpus=cpus
        )

    def _collect_reports(self, machine, items, path):
        """Returns why it stopped, in case that some tests are unfinished."""
        position = 0
        while self._unfinished(items) and not self._closing.wait(0.2):
            ended = not machine.running
            with path.open("rb") as file:
                file.seek(position)
                for line in filter(lambda line: line.endswith(b"\n"), file):
                    position += len(line)
                    self._accept(json.loads(line))
            if ended:
                break
            if time.time() - path.stat().st_mtime > _LONGEST_SILENCE:
                return f"was silent for {_LONGEST_SILENCE} s"
        return "ended"

    def _accept(self, data):
        report = self._config.hook.pytest_report_from_serializable(config=self._config, data=data)
        self._reports[report.nodeid].append(report)
        if report.when == "teardown":
            self._finished[report.nodeid].set()

    def _unfinished(self, items):
        return [item for item in items if not self._finished[item.nodeid].is_set()]

    def _fail(self, items, reason):
        for item in items:
            reports = self._reports[item.nodeid]
            when = "teardown" if any(report.when == "call" for report in reports) else "call"
            reports.append(pytest.TestReport(item.nodeid, item.location, {}, "failed", reason, when))
            self._finished[item.nodeid].set()
