"""Runs the commands in its arguments, with short video parts. With KILL_AT=N it dies as it records its Nth piece."""

import itertools
import os
import signal
import sys

from dubito.checkpoints.journal import Journal
from dubito.cli import app
from dubito.core.processes import joined_processes
from dubito.jobs import evaluate, job

SHORT = {(job, "PART_FRAMES"): 8, (evaluate, "_next_save"): lambda began: 0, (evaluate, "_VALUES_A_STRETCH"): 1}


def dying(function, calls):
    def call(*arguments):
        if str(next(calls)) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)

    return call


if __name__ == "__main__":
    for (module, name), value in SHORT.items():
        setattr(module, name, value)
    calls = itertools.count(1)
    job.Job.record = dying(job.Job.record, calls)
    Journal.save = dying(Journal.save, calls)
    with joined_processes():
        for command in sys.argv[1:]:
            app(command.split(), standalone_mode=False)
