"""The text of the profiles that `init` writes. Any commented setting works once uncommented."""

import re
import subprocess

from prefect_hpcdask.settings.layers import FORMAT_VERSION

_TOP = """\
# A profile for HPCDaskTaskRunner. Its keys are the runner's arguments.
version = {version}
cluster_class = "{backend}"

# Workers, not jobs.
workers = 2
# A map starts when this many workers have joined. The default is all of them.
# gate = 1
# Retry an item that ran out of memory on larger workers, up to this size.
# max_memory = "16GB"

[cluster_kwargs]
"""
_LOCAL = """\
threads_per_worker = 1
# Of one worker. The default is an equal share of this machine's memory.
# memory_limit = "2GB"
"""
_KUBERNETES = """\
# It needs the flow's Python version and packages, and prefect-hpcdask.
image = "registry.example/your-image:latest"
# namespace = "default"
# Of one worker. Its threads and its memory limit follow from these.
resources = { limits = { cpu = "1", memory = "2Gi" } }
"""
_BATCH = """\
# One job. Its workers (processes) share its cores and memory.
cores = 1
processes = 1
memory = "2GB"
# Workers are replaced before their jobs reach it.
walltime = "30m"
{own}\
# The network that the login node and the compute nodes share. `check` lists the candidates.
# interface = "ib0"
# Where workers spill. Variables are expanded on the compute node.
# local_directory = "$TMPDIR"
# Shell lines that run before the workers start.
# job_script_prologue = ["module load python"]
# Words to put before the worker's Python.
# launcher = "apptainer exec image.sif"
"""
_ACCOUNT = '# queue = "normal"\n# account = "my-project"\n'
_PROJECT = '# queue = "normal"\n# project = "my-project"\n'
_OWN = {
    "slurm": _ACCOUNT + '# job_extra_directives = ["--qos=normal"]\n',
    "pbs": _ACCOUNT,
    "moab": _ACCOUNT,
    "lsf": _PROJECT,
    "oar": _PROJECT,
    "sge": _PROJECT + "# Grid Engine grants cores and memory only by the site's own names.\n"
    '# resource_spec = "h_vmem=2G"\n',
    "htcondor": 'disk = "1GB"\n',
}


def starter(backend: str) -> str:
    top = _TOP.format(version=FORMAT_VERSION, backend=backend)
    if backend in ("local", "kubernetes"):
        return top + (_LOCAL if backend == "local" else _KUBERNETES)
    own = _OWN[backend]
    if backend == "slurm" and (partitions := _slurm_partitions()):
        usual = next((name for name in partitions if name.endswith("*")), partitions[0])
        own = own.replace('"normal"', f'"{usual.rstrip("*")}"', 1)
        own = f"# The partitions here, with * on the default: {', '.join(partitions[:20])}\n{own}"
    return top + _BATCH.format(own=own)


def as_yaml(toml: str) -> str:
    """Only for the starters above, whose values are YAML too but for their `=`."""
    top, _, table = re.sub(r"(\w) = ", r"\1: ", toml).partition("[cluster_kwargs]\n")
    return f"{top}cluster_kwargs:\n" + "".join(f"  {line}\n" for line in table.splitlines())


def _slurm_partitions() -> list[str]:
    try:
        answer = subprocess.run(
            ["sinfo", "--noheader", "--format=%P"],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=10,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return []
    names = dict.fromkeys(answer.stdout.split())
    return [name for name in names if re.fullmatch(r"[\w.-]+\*?", name)]
