"""The job objects of one sandbox and their nesting, in the client.

Microsoft documents that a job with UI limits (on windows and the clipboard) cannot be nested, and a logon
already puts the runner in a job. A self-test therefore tries each of `JOB_CONFIGURATIONS` on a suspended
process.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

from stockade.backends.windows.win32 import jobs, processes
from stockade.backends.windows.win32.api import Handle
from stockade.common.errors import Gap

# The layouts, which differ in the job that has the UI limits. The values appear in the debug log.
UI_LIMITS_ON_SANDBOX_JOB = "UI limits on the sandbox job"
UI_LIMITS_ON_NESTED_JOB = "UI limits on the command job, nested in the sandbox job"
UI_LIMITS_ON_UNNESTED_JOB = "UI limits on the command job, without the sandbox job"
NO_UI_LIMITS = "no UI limits"
# Each layout, with whether commands break away from the runner's job, in order of preference.
JOB_CONFIGURATIONS = tuple(
    (layout, breaks_away_from_job)
    for layout in (UI_LIMITS_ON_SANDBOX_JOB, UI_LIMITS_ON_NESTED_JOB, UI_LIMITS_ON_UNNESTED_JOB, NO_UI_LIMITS)
    for breaks_away_from_job in (False, True)
)


class JobHierarchy:
    """One job for the whole sandbox, and one job for each command."""

    def __init__(self, limits: jobs.JobLimits) -> None:
        self._limits = limits
        self._layout = NO_UI_LIMITS
        self.sandbox_job = jobs.create_job(limits)
        self._unnested_jobs: list[Handle] = []  # Command jobs that `sandbox_job` does not contain.

    def set_layout(self, layout: str) -> None:
        self._layout = layout
        if layout == UI_LIMITS_ON_SANDBOX_JOB:
            jobs.set_ui_limits(self.sandbox_job)

    def create_command_job(self) -> Handle:
        """Return a job for one command. The caller closes the handle.

        After `track_command_job`, closing the handle kills no process: background processes run until the
        sandbox closes. Without that call, closing an unnested job kills its processes.

        The job repeats the limits, because Microsoft guarantees that a parent job enforces only some kinds
        of limit, such as memory.
        """
        job = jobs.create_job(
            self._limits.replace(should_kill_on_close=self._layout == UI_LIMITS_ON_UNNESTED_JOB)
        )
        if self._layout in (UI_LIMITS_ON_NESTED_JOB, UI_LIMITS_ON_UNNESTED_JOB):
            jobs.set_ui_limits(job)
        return job

    def track_command_job(self, job: Handle) -> None:
        """Keep an unnested `job` open, and close those that are empty. Call after the command has started."""
        if self._layout == UI_LIMITS_ON_UNNESTED_JOB:
            for empty_job in list(filter(jobs.is_empty, self._unnested_jobs)):
                self._unnested_jobs.remove(empty_job)
                empty_job.close()
            self._unnested_jobs.append(Handle(processes.duplicate_handle(job.value or 0)))

    def get_job_chain(self, command_job: Handle) -> list[int]:
        """Return the handles of the jobs that a command is assigned to, outermost first."""
        parent_jobs = () if self._layout == UI_LIMITS_ON_UNNESTED_JOB else (self.sandbox_job,)
        return [job.value or 0 for job in (*parent_jobs, command_job)]

    def find_gaps(self, *, is_process_limit_shared: bool) -> list[Gap]:
        """Return the gap of the job objects, if any.

        `is_process_limit_shared` is false if a self-test showed that `max_processes` is not enforced across
        commands.
        """
        with self.create_command_job() as command_job:
            has_ui_limits = jobs.has_ui_limits(
                self.sandbox_job if self._layout == UI_LIMITS_ON_SANDBOX_JOB else command_job
            )
        if not jobs.has_limits(self.sandbox_job, self._limits):
            cause = "the limits that Windows reports for the job object differ from those that were set"
        elif self._layout == UI_LIMITS_ON_UNNESTED_JOB and (
            self._limits.max_memory_bytes or self._limits.max_processes
        ):
            cause = "job objects cannot be nested, so max_memory and max_processes apply only to each command"
        elif not is_process_limit_shared:
            cause = "max_processes applies at most to each command, and not to the whole sandbox"
        elif not has_ui_limits:
            cause = "commands cannot be denied the clipboard, because Stockade itself runs in a job object"
        else:
            return []
        return [Gap("processes.job", cause, "run Stockade on Windows 10 or 11, directly from a terminal")]

    def terminate_all(self) -> None:
        for job in (self.sandbox_job, *self._unnested_jobs):
            jobs.terminate_job(job, timeout_seconds=5)

    def close(self) -> None:
        for job in (self.sandbox_job, *self._unnested_jobs):
            job.close()
