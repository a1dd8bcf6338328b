"""A tiny batch system that really runs jobs. The stand-in commands are fronts for it.

Its directory holds one file for each job, and these switches, which tests create:
`down` (the controller does not answer) and `cap` (the most jobs that may be queued);
for PBS Pro `no-history` (it forgets finished jobs), and for LSF `clock-times` (hh:mm:ss).
Jobs run in any queue but "down", where they wait, and "nope", which does not exist.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


class Refused(Exception):
    """The argument is "queue" or "cap"."""


class Engine:
    def __init__(self, directory):
        self.directory = Path(directory)

    @property
    def down(self):
        return (self.directory / "down").exists()

    def jobs(self):
        paths = sorted(self.directory.glob("*.job"))
        return {path.stem: json.loads(path.read_text()) for path in paths}

    def live(self):
        return {key: job for key, job in self.jobs().items() if job["state"] != "ended"}

    def submit(self, name, queue, walltime, script=None, command=None):
        cap = self.directory / "cap"
        if queue == "nope":
            raise Refused("queue")
        if cap.exists() and len(self.live()) >= int(cap.read_text()):
            raise Refused("cap")
        job_id = self._new_id()
        spooled = self.directory / f"{job_id}.script"
        spooled.write_text(script or f"#!/bin/sh\nexec {command}\n")
        spooled.chmod(0o700)
        self._save(job_id, {"name": name, "walltime": walltime, "state": "waiting"})
        if queue != "down":
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            supervisor = [sys.executable, "-S", __file__, self.directory, job_id]
            subprocess.Popen(supervisor, start_new_session=True, **quiet)
        else:
            (self.directory / f"{job_id}.parked").touch()
        return job_id

    def stop(self, job_id, why="deleted"):
        """False if there is no such job. `why` may also be "memory"."""
        job = self.live().get(job_id)
        if job and (self.directory / f"{job_id}.parked").exists():
            self._save(job_id, job | {"state": "ended", "why": why, "code": None})
        elif job:
            (self.directory / f"{job_id}.why").write_text(why)
            (self.directory / f"{job_id}.stop").touch()
        return job is not None

    def supervise(self, job_id):
        job = self.jobs()[job_id] | {"state": "running", "began": int(time.time())}
        process = subprocess.Popen([self.directory / f"{job_id}.script"], start_new_session=True)
        self._save(job_id, job)
        why, stop = None, self.directory / f"{job_id}.stop"
        while process.poll() is None and why is None:
            time.sleep(0.1)
            if stop.exists() or not self.directory.exists():
                why = stop.with_suffix(".why").read_text() if stop.exists() else "deleted"
            elif job["walltime"] and time.time() - job["began"] > job["walltime"]:
                why = "walltime"
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(3)
        ran = int(time.time()) - job["began"]
        self._save(job_id, job | {"state": "ended", "why": why, "code": process.wait(), "ran": ran})

    def _new_id(self):
        for number in range(101, 100_000):
            with suppress(FileExistsError):
                (self.directory / f"{number}.id").touch(exist_ok=False)
                return str(number)

    def _save(self, job_id, job):
        draft = self.directory / f"{job_id}.draft"
        draft.write_text(json.dumps(job))
        draft.replace(self.directory / f"{job_id}.job")


if __name__ == "__main__":
    Engine(sys.argv[1]).supervise(sys.argv[2])
