"""Fails when Dask moves a part of its scheduler that we reach into."""

import asyncio
import inspect
import subprocess
import sys

import distributed.gc
from distributed import Scheduler

from prefect_hpcdask.private.dask_servers import calm_scheduler, load_dashboard_on_first_visit


def test_only_the_checks_for_unset_timeouts_are_slowed():
    async def check():
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
        async with Scheduler(idle_timeout=60, **options) as scheduler:
            users = distributed.gc._gc_diagnosis_users
            calm_scheduler(scheduler)
            assert distributed.gc._gc_diagnosis_users == users - 1
            distributed.gc.enable_gc_diagnosis()
            load_dashboard_on_first_visit(scheduler, "/")
            assert len(scheduler.http_application.applications) == 1
            checks = scheduler.periodic_callbacks
            assert checks["no-workers-timeout"].callback_time == 5000
            assert checks["idle-timeout"].callback_time < 1000

    asyncio.run(check())


def test_the_worker_command_no_longer_renames_processes():
    code = (
        "from prefect_hpcdask.private.dask_servers import keep_process_names as keep; keep();"
        "from distributed.cli import dask_worker as command;"
        "print(command.enable_proctitle_on_current, command.enable_proctitle_on_children)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).count("<lambda>") == 2


def test_the_nanny_still_renames_through_the_hook_and_the_variable_that_we_disable():
    assert "enable_proctitle_on_children()" in inspect.getsource(distributed.nanny)
    assert "__DASK_PARENT_PID" in inspect.getsource(distributed.proctitle)
