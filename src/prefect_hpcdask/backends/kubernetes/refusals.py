"""Reads Kubernetes' refusal of a pod: whether it can pass, and what to change."""

import re
from contextlib import suppress

from prefect_hpcdask.backends.kubernetes.quantities import amount


def can_pass(refusal: str) -> bool:
    """Whether a pod that was refused may be accepted once others have ended."""
    quota = re.search(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)", refusal)
    if not quota:
        return "status unknown for quota" in refusal or 'serviceaccount "default"' in refusal
    with suppress(ValueError, KeyError):
        asked, limits = (dict(p.split("=") for p in part.split(",")) for part in quota.groups())
        return all(amount(asked[name]) <= amount(limit) for name, limit in limits.items())
    return True


def refusal_fix(refusal: str, setting: str) -> str:
    if "exceeded quota" in refusal:
        return f"Lower {setting}, or have the namespace's ResourceQuota raised."
    if "must specify" in refusal or "usage per" in refusal:
        return f"Set {setting} to what the namespace's ResourceQuota or LimitRange demands."
    if "serviceaccount" in refusal and "not found" in refusal:
        return "Check service_account."
    if "PodSecurity" in refusal:
        return "Give the pods a securityContext in custom_cluster_spec."
    return "Check cluster_kwargs; `prefect-hpcdask describe` shows the manifests."
