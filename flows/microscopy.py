"""Count the cells in a folder of micrographs, and write one CSV row for each image.

    python flows/microscopy.py [--folder FOLDER] [--tiles N] [--output FILE]

With no folder, it cuts tiles from two micrographs that come with scikit-image.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from prefect import flow, get_run_logger, task
from skimage import color, data, filters, io, measure, util

from prefect_hpcdask import ClusterError, HPCDaskTaskRunner

SUFFIXES = {".png", ".tif", ".tiff", ".jpg", ".jpeg"}
SMALLEST_CELL = 12  # pixels
TILE = 128


@task
def count_cells(path: Path) -> tuple[str, int, int]:
    """The image's name, its number of dark cells, and their area in pixels."""
    image = util.img_as_float(io.imread(path))
    grey = color.rgb2gray(image[..., :3]) if image.ndim == 3 else image
    smooth = filters.gaussian(grey, sigma=1.5)
    labels = measure.label(smooth < filters.threshold_otsu(smooth))
    areas = np.bincount(labels.ravel())[1:]
    cells = areas[areas >= SMALLEST_CELL]
    return path.name, len(cells), int(cells.sum())


def cut_tiles(folder: Path, count: int) -> None:
    # The red channel shows stained nuclei darkest; the phase image shows its cell bright.
    micrographs = [data.immunohistochemistry()[..., 0], util.invert(data.cell())]
    random = np.random.default_rng(0)
    for number in range(count):
        source = micrographs[number % len(micrographs)]
        top, left = random.integers(np.array(source.shape) - TILE)
        tile = source[top : top + TILE, left : left + TILE]
        io.imsave(folder / f"tile-{number:05}.png", tile, check_contrast=False)


def count_folder(folder: Path) -> tuple[list[tuple[str, int, int]], list[str]]:
    paths = sorted(path for path in folder.resolve().iterdir() if path.suffix.lower() in SUFFIXES)
    results = count_cells.map(paths).result(raise_on_failure=False)
    counted, skipped = {}, []
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, ClusterError):
            raise result
        if isinstance(result, BaseException):
            get_run_logger().warning("Skipped %s: %s", path.name, result)
            skipped.append(path.name)
        else:
            counted[path] = result
    if not counted:
        raise ValueError(f"There is no readable image in {folder}.")
    if any(row != count_cells.fn(path) for path, row in counted.items()):
        raise RuntimeError("The cluster's counts differ from a serial run's.")
    return list(counted.values()), skipped


@flow(task_runner=HPCDaskTaskRunner(), log_prints=True)
def microscopy(folder: Path | None = None, tiles: int = 24, output: Path = Path("cells.csv")):
    """Returns the names of the images that could not be counted."""
    if folder is not None:
        rows, skipped = count_folder(folder)
    else:
        # Beside the output, because compute nodes seldom share /tmp.
        with tempfile.TemporaryDirectory(prefix="tiles-", dir=output.parent) as samples:
            cut_tiles(Path(samples), tiles)
            rows, skipped = count_folder(Path(samples))
    with output.open("w", newline="") as file:
        csv.writer(file).writerows([("image", "cells", "area"), *rows])
    cells = sum(row[1] for row in rows)
    print(f"Wrote {output}: {cells:,} cells in {len(rows):,} images, as in a serial run.")
    return skipped


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="images to count (default: sample tiles)")
    parser.add_argument("--tiles", type=int, default=24, help="how many sample tiles to cut")
    parser.add_argument("--output", type=Path, default=Path("cells.csv"))
    microscopy(**vars(parser.parse_args()))
