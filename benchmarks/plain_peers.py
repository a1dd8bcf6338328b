"""The peers that do without Prefect, on no-op items."""

import pickle
from collections.abc import Callable

from distributed import Client

from benchmarks.bench import Trial
from benchmarks.meter import Meter
from benchmarks.workloads import increment, increment_all

CHUNK = 10_000


def time_increments(run: Callable[[list[int]], list[int]], size: int, meter: Meter) -> None:
    numbers = list(range(size))
    with meter.timing(size):
        results = run(numbers)
    if results != list(range(1, size + 1)):
        raise AssertionError("wrong results")


def client_map(trial: Trial, meter: Meter) -> None:
    with Client(meter.cluster.address) as client:

        def run(numbers: list[int]) -> list[int]:
            return client.gather(client.map(increment, numbers, pure=False))

        run(list(range(8)))
        time_increments(run, trial.size, meter)


def chunks(trial: Trial, meter: Meter) -> None:
    """Chunks travel as bytes: Dask would walk through lists, at a cost for each item."""
    with Client(meter.cluster.address) as client:

        def run(numbers: list[int]) -> list[int]:
            parts = [pickle.dumps(numbers[at : at + CHUNK]) for at in range(0, len(numbers), CHUNK)]
            done = client.gather(client.map(increment_all, parts, pure=False))
            return [result for part in done for result in pickle.loads(part)]

        run(list(range(4 * CHUNK)))
        time_increments(run, trial.size, meter)


def parsl_executor(trial: Trial, meter: Meter) -> None:
    import parsl

    executor = parsl.HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=trial.workers)
    app = parsl.python_app(increment)
    # Its debug log is on by default, and would slow it.
    with parsl.load(parsl.Config(executors=[executor], initialize_logging=False)):

        def run(numbers: list[int]) -> list[int]:
            return [future.result() for future in [app(number) for number in numbers]]

        run(list(range(8)))
        time_increments(run, trial.size, meter)


PLAIN_PEERS = {"client-map": client_map, "chunks": chunks, "parsl": parsl_executor}
