"""Removes everything that carries a run's tag, whether or not the operator is there."""

import shlex
import time

from prefect_hpcdask.backends.base import Leftovers
from prefect_hpcdask.backends.kubernetes import names
from prefect_hpcdask.backends.kubernetes.api import (
    CLUSTERS,
    DEPLOYMENTS,
    PODS,
    SERVICES,
    WORKER_GROUPS,
    Api,
    ApiError,
    Kind,
    Object,
)

# Not 0, which would remove a pod from the API while its processes still run.
POD_GRACE = 1
_OPERATOR_FINALIZER = "kopf.zalando.org/KopfFinalizerMarker"
_OPERATOR_GRACE = 2.0


def remove_run(api: Api, tag: str, deadline: float) -> Leftovers:
    """`deadline` is on the monotonic clock."""
    selector = f"{names.TAG_LABEL}={tag}"
    began = time.monotonic()
    remaining: tuple[str, ...] = ()
    while True:
        try:
            remaining = _remove(api, selector, time.monotonic() - began > _OPERATOR_GRACE)
            if not remaining:
                return Leftovers(confirmed=True)
        except ApiError as error:
            if error.status in (401, 403):
                break
        if time.monotonic() + 0.3 >= deadline:
            break
        time.sleep(0.3)
    return Leftovers(False, remaining, removal_command(tag, api.namespace, api.context))


def removal_command(tag: str, namespace: str | None, context: str | None) -> str:
    words = ["kubectl"]
    words += ["--context", context] if context else []
    words += ["-n", namespace] if namespace else []
    kinds = "daskclusters,daskworkergroups,deployments,services,pods"
    return shlex.join([*words, "delete", kinds, "-l", f"{names.TAG_LABEL}={tag}"])


def _remove(api: Api, selector: str, operator_is_late: bool) -> tuple[str, ...]:
    """One round, which returns what it found. Owners are listed first, so nothing slips by."""
    found: dict[Kind, list[Object]] = {}
    for kind in (CLUSTERS, WORKER_GROUPS, DEPLOYMENTS, SERVICES, PODS):
        found[kind] = api.find(kind, selector)
        if kind in (CLUSTERS, WORKER_GROUPS) and not all(map(_is_going, found[kind])):
            api.delete(kind, selector)
    for cluster in found[CLUSTERS] if operator_is_late else ():
        if _is_going(cluster) and _OPERATOR_FINALIZER in cluster["metadata"].get("finalizers", ()):
            api.remove_finalizer(CLUSTERS, cluster, _OPERATOR_FINALIZER)
    # The scheduler's pod would only be replaced while its Deployment exists.
    only_jobs = f",{names.JOB_LABEL}" if found[CLUSTERS] or found[DEPLOYMENTS] else ""
    if any(
        pod["metadata"].get("deletionGracePeriodSeconds", POD_GRACE + 1) > POD_GRACE
        for pod in found[PODS]
        if not only_jobs or names.JOB_LABEL in pod["metadata"]["labels"]
    ):
        api.delete(PODS, selector + only_jobs, POD_GRACE)
    return tuple(
        f"{kind.plural}/{each['metadata']['name']}" for kind in found for each in found[kind]
    )


def _is_going(resource: Object) -> bool:
    return "deletionTimestamp" in resource["metadata"]
