"""Parts of Dask's scheduler and worker command that are not public."""

import os
from typing import Any

from distributed import nanny, proctitle
from distributed.gc import disable_gc_diagnosis
from tornado import web

_SLOW_CHECK_MS = 5000


def keep_process_names() -> None:
    """Call before importing Dask's worker command, which renames processes "dask worker [...]".

    Without cgroups, Slurm loses track of a process whose name has a space, and of its children.
    """
    proctitle.enable_proctitle_on_current = proctitle.enable_proctitle_on_children = lambda: None
    nanny.enable_proctitle_on_children = lambda: None
    os.environ.pop("__DASK_PARENT_PID", None)  # inherited if the flow has started a nanny


def calm_scheduler(scheduler: Any) -> None:
    """Slow the checks that run four times a second for timeouts that are not set."""
    disable_gc_diagnosis()
    timeouts = {
        "idle-timeout": scheduler.idle_timeout,
        "no-workers-timeout": scheduler.no_workers_timeout,
    }
    for name, timeout in timeouts.items():
        if not timeout and name in scheduler.periodic_callbacks:
            scheduler.periodic_callbacks[name].callback_time = _SLOW_CHECK_MS


def load_dashboard_on_first_visit(scheduler: Any, prefix: str) -> None:
    """Bokeh costs a second at the start and CPU ever after, and most runs are not watched."""
    routes = scheduler.http_application

    class Loader(web.Application):
        loaded = False

        def find_handler(self, request: Any, **kwargs: Any) -> Any:
            if not self.loaded:
                self.loaded = True
                _add_dashboard(scheduler, prefix)
            return None  # the routes go on to the application that was just added

    routes.add_application(Loader())


def _add_dashboard(scheduler: Any, prefix: str) -> None:
    routes = scheduler.http_application
    try:
        from distributed.dashboard.scheduler import connect
    except ImportError:
        from distributed.http.routing import RoutingApplication
        from distributed.http.utils import get_handlers

        notice = get_handlers(scheduler, ["distributed.http.scheduler.missing_bokeh"], prefix)
        routes.add_application(RoutingApplication(notice))
    else:
        connect(routes, scheduler.http_server, scheduler, prefix=prefix)
