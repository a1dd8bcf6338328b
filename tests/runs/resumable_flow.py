"""The flow of `test_resume.py`. Usage: resumable_flow.py FOLDER SCHEDULER_ADDRESS"""

import os
import signal
import sys
from pathlib import Path

from prefect import flow, task
from prefect.cache_policies import INPUTS, TASK_SOURCE

from prefect_hpcdask import HPCDaskTaskRunner


@task(persist_result=True, cache_policy=INPUTS + TASK_SOURCE)
def square(folder, number):
    if number >= 6 and Path(folder, "doomed").exists():
        if number == 6:
            os.kill(int(Path(folder, "pid").read_text()), signal.SIGKILL)
        raise RuntimeError("the flow is dead")
    with open(f"{folder}/computed", "a") as journal:
        journal.write(f"{number}\n")
    return number**2


@flow(task_runner=HPCDaskTaskRunner(address=sys.argv[2]))
def squares(folder):
    Path(folder, "pid").write_text(str(os.getpid()))
    return square.map(folder, range(10)).result()


if __name__ == "__main__":
    print(squares(sys.argv[1]))
