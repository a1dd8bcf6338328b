import signal
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import eventually

FLOW = Path(__file__).with_name("resumable_flow.py")


def test_a_rerun_of_a_killed_flow_computes_only_what_is_missing(api, one_worker, tmp_path):
    def run():
        command = [sys.executable, FLOW, tmp_path, one_worker.scheduler_address]
        return subprocess.run(command, capture_output=True, text=True)

    def computed():
        return [int(line) for line in (tmp_path / "computed").read_text().split()]

    (tmp_path / "doomed").touch()
    killed = run()
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    eventually(lambda: not any("hpcdask" in name for name in one_worker.scheduler.plugins))
    assert computed() == list(range(6))

    (tmp_path / "doomed").unlink()
    resumed = run()
    assert resumed.stdout.strip() == str([number**2 for number in range(10)]), resumed.stderr
    assert computed() == list(range(10))
