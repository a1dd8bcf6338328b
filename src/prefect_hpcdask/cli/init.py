"""`prefect-hpcdask init`: write a commented starter profile for this machine's scheduler."""

import argparse
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from prefect_hpcdask.errors import SettingsError

# In order of trust: Slurm and Moab ship look-alikes of other schedulers' commands.
_COMMANDS = {
    "slurm": "sbatch",
    "lsf": "bsub",
    "oar": "oarsub",
    "moab": "msub",
    "sge": "qconf",
    "pbs": "pbsnodes",
    "htcondor": "condor_submit",
    "kubernetes": "kubectl",
}


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "init",
        help="write a starter profile for this machine's scheduler",
        description="Detect the scheduler, and write a commented starter profile for it.",
    )
    parser.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="default: profiles/SCHEDULER.toml"
    )
    parser.add_argument(
        "--scheduler", choices=["local", *_COMMANDS], help="use this one instead of detecting it"
    )
    parser.set_defaults(run=run)


def detect() -> list[str]:
    found = [name for name, command in _COMMANDS.items() if shutil.which(command)]
    if shutil.which("qsub") and not found:
        found.append("sge" if "SGE_ROOT" in os.environ else "pbs")
    if "KUBERNETES_SERVICE_HOST" in os.environ and "kubernetes" not in found:
        found.append("kubernetes")
    return found


def run(arguments: argparse.Namespace) -> int:
    from prefect_hpcdask.cli.starters import as_yaml, starter

    found = [arguments.scheduler] if arguments.scheduler else detect()
    backend = found[0] if found else "local"
    path: Path = arguments.file or Path("profiles", f"{backend}.toml")
    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
        raise SettingsError(f"A profile is TOML or YAML. Name it {path}.toml or {path}.yaml.")
    text = starter(backend)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text if path.suffix.lower() == ".toml" else as_yaml(text))
    except FileExistsError as error:
        raise SettingsError(f"{error.filename} exists. Remove it, or name another file.") from None
    except OSError as error:
        raise SettingsError(f"{path} cannot be written: {error.strerror}.") from None
    if not found:
        print("Found no scheduler here, so the profile is local. --scheduler chooses another.")
    elif len(found) > 1:
        print(f"Found {', '.join(found)}, and chose {backend}. --scheduler chooses another.")
    quoted = shlex.quote(str(path))
    print(
        f"Wrote {path} for {backend}. Edit it, then:\n"
        f"  prefect-hpcdask describe {quoted}\n"
        f"  prefect-hpcdask check {quoted}\n"
        f"  PREFECT_HPCDASK_PROFILE={quoted} python your_flow.py"
    )
    return 0
