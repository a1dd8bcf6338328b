"""Score every district in every region: 22 maps of 65 items, all submitted at once.

    python flows/fan_out.py [--regions N] [--districts N] [--seconds S]

On Kubernetes it carries on when a worker is evicted or the scheduler is deleted.
"""

import argparse
import random
import statistics
import time

from prefect import flow, task, unmapped

from prefect_hpcdask import HPCDaskTaskRunner


def score(region: int, district: int) -> float:
    readings = random.Random(f"{region}/{district}")
    return statistics.median(readings.random() for _ in range(1_000))


@task
def score_district(region: int, district: int, seconds: float) -> float:
    time.sleep(seconds)  # stands for fetching the readings
    return score(region, district)


@flow(task_runner=HPCDaskTaskRunner(), log_prints=True)
def fan_out(regions: int = 22, districts: int = 65, seconds: float = 0.0) -> list[list[float]]:
    maps = [
        score_district.map(unmapped(region), range(districts), unmapped(seconds))
        for region in range(regions)
    ]
    scores = [futures.result() for futures in maps]
    if scores != [[score(r, d) for d in range(districts)] for r in range(regions)]:
        raise RuntimeError("The cluster's scores differ from a serial run's.")
    print(f"{regions * districts:,} scores in {regions} maps, as in a serial run.")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--regions", type=int, default=22)
    parser.add_argument("--districts", type=int, default=65)
    parser.add_argument("--seconds", type=float, default=0.0)
    fan_out(**vars(parser.parse_args()))
