"""Write sites in each stored format, and time reading them back against arrays in memory.

    python benchmarks/streaming.py [--sites 1000000] [--folder PATH]

Each measurement runs in its own process, so that its peak resident memory is its own.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hvi._data.site_data import SiteData, write_sites

BLOCK = 50_000


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def chunks(n_site: int) -> Iterator[SiteData]:
    """Sites with 8 covariates, and two drivers and one stream of 64 float32 values."""
    rng = np.random.default_rng(0)
    for start in range(0, n_site, BLOCK):
        n = min(BLOCK, n_site - start)
        rain, heat, y = rng.random((3, n, 64), np.float32)
        yield SiteData(rng.random((n, 8), np.float32), {"rain": rain, "heat": heat}, y, 0.1)


def write(path: Path, n_site: int) -> tuple[float, float]:
    before, start = peak_megabytes(), time.perf_counter()
    write_sites(path, chunks(n_site))
    return time.perf_counter() - start, peak_megabytes() - before


def read(path: Path, in_memory: bool) -> tuple[float, float, float]:
    before = peak_megabytes()
    data = SiteData.open(path).load() if in_memory else SiteData.open(path)
    rng, shuffled, in_order = np.random.default_rng(1), [], []
    for first in range(0, data.n_site, BLOCK):
        picks = rng.integers(data.n_site, size=BLOCK), slice(first, first + BLOCK)
        for times, pick in zip((shuffled, in_order), picks, strict=True):
            start = time.perf_counter()
            data.load(pick)
            times.append(time.perf_counter() - start)
    return float(np.median(shuffled)), float(np.median(in_order)), peak_megabytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=1_000_000)
    parser.add_argument("--folder", help="where to write; the default is the temporary folder")
    options = parser.parse_args()
    print(f"{options.sites:,} sites; reads of {BLOCK:,} sites; x is the ratio to memory")
    baseline = None
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in ("folder", "sites.nc", "sites.zarr"):
            with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                path = Path(folder) / name
                seconds, written = pool.apply(write, (path, options.sites))
                baseline = baseline or pool.apply(read, (path, True))
                shuffled, in_order, grown = pool.apply(read, (path, False))
            print(
                f"{name:11} write {seconds:.1f} s, +{written:.0f} MB | "
                f"shuffled {shuffled * 1e3:.0f} ms ({shuffled / baseline[0]:.1f}x), "
                f"slice {in_order * 1e3:.0f} ms ({in_order / baseline[1]:.1f}x), +{grown:.0f} MB"
            )


if __name__ == "__main__":
    main()
