"""Runs on Kubernetes: a DaskCluster through the Dask operator, and one pod for each job."""

from prefect_hpcdask.backends.kubernetes.backend import KubernetesBackend

__all__ = ["KubernetesBackend"]
