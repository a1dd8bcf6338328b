"""Fit a warming trend to each member of a model ensemble, on whatever the site's profile names.

    PREFECT_HPCDASK_PROFILE=flows/profiles/pbs-site.yaml python flows/site_profile.py [--members N]

The flow knows nothing of the site. With no profile, it runs on this machine.
"""

import argparse

import numpy as np
from prefect import flow, task

from prefect_hpcdask import HPCDaskTaskRunner

YEARS = np.arange(100 * 365) / 365


@task
def warming_trend(member: int) -> float:
    """Degrees a century, in a made-up daily series of seasons, drift and weather."""
    random = np.random.default_rng(member)
    drift = random.normal(0.02, 0.005) * YEARS
    daily = 10 * np.cos(2 * np.pi * YEARS) + drift + random.normal(0, 3, YEARS.size)
    annual = daily.reshape(100, 365).mean(axis=1)
    return 100 * float(np.polyfit(np.arange(100), annual, 1)[0])


@flow(task_runner=HPCDaskTaskRunner(), log_prints=True)
def site_profile(members: int = 20) -> list[float]:
    trends = warming_trend.map(range(members)).result()
    np.testing.assert_allclose(trends, [warming_trend.fn(member) for member in range(members)])
    print(f"{members:,} members warm {np.mean(trends):.2f} degrees a century, as in a serial run.")
    return trends


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--members", type=int, default=20)
    site_profile(**vars(parser.parse_args()))
