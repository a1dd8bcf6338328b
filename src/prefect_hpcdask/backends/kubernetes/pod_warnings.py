"""Why a pod is still being created. A volume that cannot be mounted shows only in events."""

import time
from contextlib import suppress
from dataclasses import replace

from prefect_hpcdask.backends.kubernetes.api import Api, ApiError
from prefect_hpcdask.backends.kubernetes.pod_status import quote
from prefect_hpcdask.core.jobs import Pending

_ASK_EVERY = 5.0


class PodWarnings:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._asked_at = time.monotonic()
        self._by_pod: dict[str, str] = {}

    def explain(self, pod: str, status: Pending) -> Pending:
        if status.reason not in ("ContainerCreating", "PodInitializing"):
            return status
        if time.monotonic() - self._asked_at > _ASK_EVERY:
            with suppress(ApiError):  # the plain reason is still true
                events = sorted(
                    self._api.pod_warnings(), key=lambda e: e.get("lastTimestamp") or ""
                )
                self._by_pod = {
                    event["involvedObject"]["name"]: quote(event)
                    for event in events
                    if event.get("reason") != "FailedScheduling"  # it has a node by now
                }
            self._asked_at = time.monotonic()
        return replace(status, reason=self._by_pod.get(pod, status.reason))
