"""The fixtures and hooks of the whole suite."""

import signal
import sys

import pytest

pytest.register_assert_rewrite("support")

from support.environment import IsolatedEnvironment
from support.fixtures import base_directory, environment, host_temp_directory, module_environment  # noqa: F401


def pytest_configure():
    """Undo the signal state that `nohup` and a shell's `&` set, since each child process would inherit it."""
    if sys.platform == "win32":
        return
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for name in (
        "SIGHUP",
        "SIGINT",
        "SIGQUIT",
        "SIGTERM",
        "SIGTSTP",
        "SIGTTIN",
        "SIGTTOU",
        "SIGUSR1",
        "SIGUSR2",
    ):
        if signal.getsignal(signal_number := signal.Signals[name]) == signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler if name == "SIGINT" else signal.SIG_DFL)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Attach the host's gaps to each report, which is how an xdist worker passes them to the summary."""
    report = yield
    report.waived_gaps = list(IsolatedEnvironment.cached_host_gaps or ())
    return report


def pytest_terminal_summary(terminalreporter):
    """List the waived gaps: they turn failures into xfails, so a green run may have enforced little."""
    reports = (report for reports in terminalreporter.stats.values() for report in reports)
    if gap_names := sorted({name for report in reports for name in getattr(report, "waived_gaps", ())}):
        terminalreporter.write_line(
            f"Waived, since this host cannot enforce them: {', '.join(gap_names)}", yellow=True
        )
