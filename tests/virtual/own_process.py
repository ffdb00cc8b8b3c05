"""A pytest plugin that gives one folder's tests a process of their own, since the devices cannot be uninstalled.

A run that holds other tests too starts a second pytest, sends it each of the folder's tests by id, and shows the
reports that come back as its own. A run of the folder alone needs none of that, so `-s` and `--pdb` work there.
"""

import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import pytest

CHANNEL = "SHARDPIPE_TEST_CHANNEL"


def plugin(folder: Path):
    channel = os.environ.pop(CHANNEL, None)
    return Parent(folder) if channel is None else Child(Connection(int(channel)))


class Parent:
    def __init__(self, folder: Path):
        self.folder = folder
        self.mixed = False
        self.child = None

    def pytest_collection_finish(self, session):
        self.mixed = not all(self.in_folder(item) for item in session.items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not (self.mixed and self.in_folder(item)):
            return None
        if item.config.pluginmanager.hasplugin("timeout"):
            item.config.hook.pytest_timeout_cancel_timer(item=item)  # the child keeps the time
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self.run_in_child(item, nextitem):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_sessionfinish(self):
        if self.child is not None:
            self.stop_child()

    def in_folder(self, item) -> bool:
        return item is not None and item.path.is_relative_to(self.folder)

    def run_in_child(self, item, nextitem) -> list[pytest.TestReport]:
        if self.child is None:
            self.start_child(item.session)
        try:
            self.channel.send((item.nodeid, nextitem.nodeid if self.in_folder(nextitem) else None))
            answer = self.channel.recv()
        except (EOFError, ConnectionError):
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", self.stop_child(), "call")]
        return [item.config.hook.pytest_report_from_serializable(config=item.config, data=data) for data in answer]

    def start_child(self, session):
        files = sorted({item.path for item in session.items if self.in_folder(item)})
        style = session.config.getoption("tbstyle")
        self.channel, far_end = Pipe()
        self.output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed by stop_child)
        with far_end:
            self.child = subprocess.Popen(
                [sys.executable, "-m", "pytest", "-q", f"--tb={style}", "-p", "no:cacheprovider", *files],
                cwd=session.config.rootpath,
                env={**os.environ, CHANNEL: str(far_end.fileno()), "PYTEST_ADDOPTS": ""},
                pass_fds=[far_end.fileno()],
                stdout=self.output,
                stderr=subprocess.STDOUT,
            )

    def stop_child(self) -> str:
        """End the child, and say how it ended."""
        child, self.child = self.child, None
        self.channel.close()
        try:
            child.wait(timeout=20)
        except subprocess.TimeoutExpired:
            child.kill()
        with self.output:
            self.output.seek(0)
            return f"the device tests' process ended with status {child.wait()}:\n{self.output.read()[-8000:]}"


class Child:
    def __init__(self, channel: Connection):
        self.channel = channel
        self.reports = []

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        config, items = session.config, {item.nodeid: item for item in session.items}
        while True:
            try:
                test, next_test = self.channel.recv()
            except EOFError:
                return True
            config.hook.pytest_runtest_protocol(item=items[test], nextitem=items.get(next_test))
            self.channel.send(
                [config.hook.pytest_report_to_serializable(config=config, report=r) for r in self.reports]
            )
            self.reports.clear()
