"""Read many HDF5 files as one Dask array, take spectra by FFT, and find their main modes by SVD.

    python flows/spectra.py [--files N] [--tapers N] [--scratch FOLDER]

The traces stay in the workers' memory while one taper after another is tried. When a job
nears its walltime, they move to its replacement.
"""

import argparse
import tempfile
from pathlib import Path

import dask
import dask.array as da
import h5py
import numpy as np
from prefect import flow, task, unmapped

from prefect_hpcdask import HPCDaskTaskRunner, get_dask_client

SHAPE = (256, 256)  # traces in a file, samples in a trace
TONES = np.array([11, 37, 90])  # cycles in a trace
MODES = 3


@task
def record(number: int, folder: Path) -> Path:
    """Stands in for an instrument: three tones of varying strength, in noise."""
    random = np.random.default_rng(number)
    tones = np.sin(2 * np.pi * np.outer(TONES, np.arange(SHAPE[1])) / SHAPE[1])
    path = folder / f"shot-{number:04}.h5"
    with h5py.File(path, "w") as file:
        file["traces"] = random.gamma(2, size=(SHAPE[0], 3)) @ tones + random.normal(size=SHAPE)
    return path


def read_traces(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["traces"][:]


def mode_strengths(traces, taper: np.ndarray):
    """Takes a NumPy array or a Dask array."""
    library = da if isinstance(traces, da.Array) else np
    spectra = abs(library.fft.rfft(traces * taper, axis=1))
    return library.linalg.svd(spectra, full_matrices=False)[1][:MODES]


@task
def decompose(paths: list[Path], tapers: list[np.ndarray]) -> np.ndarray:
    with get_dask_client() as client:
        files = [da.from_delayed(dask.delayed(read_traces)(p), SHAPE, float) for p in paths]
        traces = client.persist(da.concatenate(files))
        return np.array([client.compute(mode_strengths(traces, t)).result() for t in tapers])


@flow(task_runner=HPCDaskTaskRunner(), log_prints=True)
def spectra(files: int = 12, tapers: int = 2, scratch: Path = Path(".")) -> np.ndarray:
    windows = [np.kaiser(SHAPE[1], beta) for beta in np.linspace(2, 12, tapers)]
    with tempfile.TemporaryDirectory(prefix="shots-", dir=scratch) as folder:
        paths = record.map(range(files), unmapped(Path(folder).resolve())).result()
        # Called, not submitted: it runs in the flow's process, so it may outlast any one job.
        strengths = decompose(paths, windows)
        traces = np.concatenate([read_traces(path) for path in paths])
    np.testing.assert_allclose(strengths, [mode_strengths(traces, taper) for taper in windows])
    print(f"The main modes of {len(traces):,} traces are {strengths[0]}, as in a serial run.")
    return strengths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=12)
    parser.add_argument("--tapers", type=int, default=2, help="how many windows to try")
    parser.add_argument("--scratch", type=Path, default=Path("."), help="a folder workers share")
    spectra(**vars(parser.parse_args()))
