"""Runs trials, each in a fresh process, and keeps their figures."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tests.support.server import PrefectServer

ROOT = Path(__file__).parents[1]
TRIAL_TIMEOUT = 2 * 3600

Figures = dict[str, float]


class TrialFailed(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    contender: str
    workload: str
    size: int  # items, or seconds of work where items sleep
    workers: int = 2
    worker_memory: str = "0"
    speed_up: int = 1  # what the times of a sizing mix are divided by


class Bench:
    def __init__(self, folder: Path, server: PrefectServer, repeats: int | None, tiny: bool):
        self.folder = folder
        self.server = server
        self.repeats = repeats
        self.tiny = tiny
        self.used: dict[Trial, list[Figures]] = {}
        self._done: dict[Trial, list[Figures]] = {}

    def size(self, full: int, tiny: int) -> int:
        return tiny if self.tiny else full

    def require_slurm(self) -> None:
        if not shutil.which("sbatch"):
            raise TrialFailed("there is no sbatch on the PATH")

    def run(self, *trials: Trial, repeats: int = 3, at_once: int = 1) -> list[list[Figures]]:
        """Each trial's repeats. Trials take turns, so that a drift in load touches all alike."""
        new = [trial for trial in trials if trial not in self._done]
        turns = new * (self.repeats or repeats)
        with ThreadPoolExecutor(at_once) as pool:
            figures = list(pool.map(self._run_once, turns))
        self._done.update({trial: figures[turn :: len(new)] for turn, trial in enumerate(new)})
        self.used.update({trial: self._done[trial] for trial in trials})
        return [self._done[trial] for trial in trials]

    def _run_once(self, trial: Trial) -> Figures:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        environment = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "PREFECT_API_URL": self.server.api_url,
            "PREFECT_HOME": str(folder),
            "XDG_STATE_HOME": str(folder),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "DO_NOT_TRACK": "1",
        }
        arguments = [json.dumps(asdict(trial)), str(self.server.process.pid)]
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.trial", *arguments],
                cwd=folder,
                env=environment,
                stdout=log,
                stderr=log,
            )
        with suppress(subprocess.TimeoutExpired):
            process.wait(TRIAL_TIMEOUT)
        process.send_signal(signal.SIGINT)
        if process.wait() != 0:
            raise TrialFailed(f"{trial} ended with:\n{(folder / 'log').read_text()[-4000:]}")
        return json.loads((folder / "figures.json").read_text())
