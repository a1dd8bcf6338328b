"""Fails when dask-jobqueue moves a part of its job classes that we read."""

import inspect

from dask_jobqueue import JobQueueCluster
from dask_jobqueue.htcondor import HTCondorJob
from dask_jobqueue.slurm import SLURMJob

from prefect_hpcdask.private import jobqueue

JOB = {"cores": 1, "memory": 2**30, "job_script_prologue": ["module load x"]}


def test_a_job_class_gives_its_header_prologue_and_commands():
    template = jobqueue.job_template(SLURMJob, "slurm", JOB, mapping=False)
    assert "#SBATCH --mem=1G" in template.header
    assert template.prologue == ("module load x",)
    assert (template.submit_command, template.cancel_command) == (("sbatch",), ("scancel",))


def test_htcondors_header_is_a_mapping():
    kwargs = JOB | {"disk": 1024, "submit_command_extra": ["-name", "a b"]}
    template = jobqueue.job_template(HTCondorJob, "htcondor", kwargs, mapping=True)
    assert "MY.DaskWorkerDisk = 1024" in template.header
    assert template.submit_command == ("condor_submit", "-name", "a b")


def test_we_know_every_keyword_that_the_cluster_keeps_for_itself():
    kept = inspect.signature(JobQueueCluster).parameters.keys() - {"config_name", "job_kwargs"}
    assert kept == jobqueue._CLUSTER_KEYWORDS
