from distributed import get_worker
from prefect import flow, task

from prefect_hpcdask import HPCDaskTaskRunner
from tests.support.settings import write

PROFILE = """
cluster_class: lsf
workers: 1000
gate: 800
cluster_kwargs: {cores: 512, processes: 2, memory: 3GB, env_extra: exit 1}
"""


def test_a_rehearsed_worker_has_the_threads_and_memory_of_the_real_one(api, monkeypatch):
    @task
    def own_size(_):
        worker = get_worker()
        return worker.state.nthreads, worker.memory_manager.memory_limit

    @flow(task_runner=HPCDaskTaskRunner())
    def sizes():
        return own_size.map(range(2)).result()

    # After the flow is defined: settings are read when it runs.
    monkeypatch.setenv("PREFECT_HPCDASK_PROFILE", write("site.yaml", PROFILE))
    monkeypatch.setenv("PREFECT_HPCDASK_REHEARSE", "yes")
    assert sizes() == [(256, 1_500_000_000)] * 2
