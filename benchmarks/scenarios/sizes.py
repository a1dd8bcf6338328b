"""Jobs that size themselves, against jobs that are set by hand."""

import statistics

from benchmarks.bench import Bench, Figures, Trial
from benchmarks.goals import Goal, each, ratios
from benchmarks.mixes import MIXES
from benchmarks.sizing_simulated import compare

HAND_SET = ("a job for each item", "one job")  # the shapes of `sizing_on_slurm`


def sizing_slurm(bench: Bench) -> list[Goal]:
    """Jobs that size themselves from "auto", against hand-set ones, for 4 workers on Slurm."""
    return _on_slurm(bench, list(MIXES), speed_up=30)


def sizing_slurm_long(bench: Bench) -> list[Goal]:
    """The heavy-tailed mix again, with items that last several times a job's start."""
    return _on_slurm(bench, ["heavy-tailed"], speed_up=bench.size(10, 30))


def _on_slurm(bench: Bench, mixes: list[str], speed_up: int) -> list[Goal]:
    bench.require_slurm()
    size = bench.size(40, 4)
    trials = [Trial("ours-slurm", name, size, workers=4, speed_up=speed_up) for name in mixes]
    results = bench.run(*trials, repeats=1)
    units = {"seconds": "time", "core_seconds": "core-hours", "gb_seconds": "memory-hours"}
    goals = []
    for mix, runs in zip(mixes, results, strict=True):
        for figure, unit in units.items():
            by_hand = {name: each(runs, f"{name}: {figure}") for name in HAND_SET}
            best = min(by_hand, key=lambda name: sum(by_hand[name]))
            for run, most in (("first", 1.4), ("second", 1.15)):
                if figure == "gb_seconds":
                    most = 0.5 if mix == "heavy-tailed" else None
                values = ratios(each(runs, f"{run}: {figure}"), by_hand[best])
                why = f"{_account(runs, run)}; by hand, {_account(runs, best)}"
                goals.append(Goal(f"{mix}, {run} run: times the {unit}", values, None, most, why))
    return goals


def _account(runs: list[Figures], run: str) -> str:
    def median(figure: str) -> str:
        return f"{statistics.median(each(runs, f'{run}: {figure}')):.0f}"

    return (
        f"{median('seconds')} s, of which {median('waited')} s for first workers, "
        f"{median('jobs')} jobs, {median('reruns')} reruns, {median('core_seconds')} core-s, "
        f"{median('gb_seconds')} GB-s"
    )


def sizing(bench: Bench) -> list[Goal]:
    """Jobs that size themselves from "auto", against hand-set ones, at 1,000 simulated workers."""
    goals = []
    for name, mix in MIXES.items():
        workers = bench.size(1_000, 10)
        repeats = [compare(mix, workers, seed) for seed in range(bench.repeats or 1)]
        by_hand, first, second = (list(runs) for runs in zip(*repeats, strict=True))
        for label, runs, bound in (("first", first, 1.4), ("second", second, 1.15)):
            for figure, most in (("time", bound), ("core-hours", bound), ("memory-hours", None)):
                if (name, figure) == ("heavy-tailed", "memory-hours"):
                    most = 0.5
                values = ratios(each(runs, figure), each(by_hand, figure))
                goals.append(Goal(f"{name}, {label} run: times the {figure}", values, at_most=most))
    return goals
