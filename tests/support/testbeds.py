"""Finds out which testbeds are up, and the environment that reaches each."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "testbeds"
PROBES = {"slurm": "squeue", "htcondor": "condor_q", "sge": "qstat"}
NAMES = {*PROBES, "kubernetes", "browser", "netns"}


@functools.cache
def environment(name):
    """The variables to set, or None if the testbed is not up."""
    if name == "browser":
        return {} if shutil.which("chromium") else None
    if name == "netns":
        return {} if os.geteuid() == 0 and shutil.which("ip") else None
    script = SCRIPTS / f"{name}.sh"
    if name == "kubernetes":
        probe = subprocess.run([script, "exec", "true"], capture_output=True)
        return {} if probe.returncode == 0 else None
    shell = f'eval "$("$0" env)" && test -e "${{SLURM_CONF:-/}}" && {PROBES[name]} >&2 && env -0'
    probe = subprocess.run(["bash", "-c", shell, script], capture_output=True, text=True)
    if probe.returncode:
        return None
    variables = dict(pair.split("=", 1) for pair in probe.stdout.split("\0") if pair)
    wanted = ("PATH", "SLURM_", "CONDOR_", "SGE_")
    return {key: value for key, value in variables.items() if key.startswith(wanted)}
