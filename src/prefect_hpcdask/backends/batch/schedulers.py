"""Every batch scheduler that we speak to."""

from prefect_hpcdask.backends.batch import htcondor, lsf, moab, oar, pbs, sge, slurm
from prefect_hpcdask.backends.batch.dialect import Dialect
from prefect_hpcdask.backends.batch.queue import Queue

SCHEDULERS: dict[str, tuple[type[Queue], type[Dialect]]] = {
    "slurm": (slurm.SlurmQueue, slurm.SlurmDialect),
    "htcondor": (htcondor.HTCondorQueue, htcondor.HTCondorDialect),
    "sge": (sge.GridEngineQueue, sge.GridEngineDialect),
    "pbs": (pbs.PBSProQueue, pbs.PBSProDialect),
    "torque": (pbs.TorqueQueue, pbs.TorqueDialect),
    "lsf": (lsf.LSFQueue, lsf.LSFDialect),
    "oar": (oar.OARQueue, oar.OARDialect),
    "moab": (moab.MoabQueue, moab.MoabDialect),
}
