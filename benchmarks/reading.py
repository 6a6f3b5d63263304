"""Read a million rows in several forms, and give the share of CPU time that each check takes.

python benchmarks/reading.py [--repeats 5]
"""

import argparse
import gc
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import hvi
from hvi._data.readers import datasets, netcdf, tables

N_SITE = N_OBS = 1000
CHECKS = {
    "dates": [(tables, "_doubt_dates"), (datasets, "_date_axes"), (datasets, "pair_by_date")],
    "copies": [(tables, "doubt_copies")],
    "ids": [(tables, "doubt_ids")],
    "fill and range": [(netcdf.Validity, "mask")],
}
SPENT: Counter[str] = Counter()


def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: object) -> Any:
        start = time.process_time()
        result = function(*arguments)
        SPENT[name] += time.process_time() - start
        return result

    return run


def cases(folder: Path) -> dict[str, Callable[[], hvi.SiteData]]:
    rng, n = np.random.default_rng(0), N_SITE * N_OBS
    table = pd.DataFrame(
        {
            "site": np.repeat([f"s{i}" for i in range(N_SITE)], N_OBS),
            "date": np.tile(pd.date_range("2001", periods=N_OBS), N_SITE),
            "rain": rng.gamma(1, 4, n).round(2),
            "temp": rng.normal(9, 5, n).round(2),
            "flow": rng.gamma(2, 1, n).round(3),
        }
    )
    visits = pd.to_timedelta(rng.integers(0, 19, (N_SITE, N_OBS)).cumsum(axis=1).ravel(), "D")
    table.to_csv(folder / "table.csv", index=False)
    dataset = table.set_index(["site", "date"]).to_xarray()
    dataset["flow"].attrs["valid_range"] = [0.0, 1e3]
    dataset.to_netcdf(folder / "table.nc")
    names = {"site": "site", "covariates": None, "drivers": ["rain", "temp"], "observed": "flow"}
    undated = partial(hvi.SiteData.from_tables, **names)
    dated = partial(undated, obs_labels="date")
    return {
        "CSV": partial(dated, folder / "table.csv"),
        "CSV, no dates": partial(undated, folder / "table.csv"),
        "NetCDF": partial(hvi.SiteData.from_xarray, folder / "table.nc", **names),
        "DataFrame": partial(dated, table),
        "  1% of days absent": partial(dated, table[rng.random(n) > 0.01]),
        "  irregular dates": partial(dated, table.assign(date=table["date"] + visits)),
        "  shuffled": partial(dated, table.sample(frac=1, random_state=0)),
        "  no dates": partial(undated, table),
        "  no dates, replicated counts": partial(
            undated, table.assign(rain=np.arange(n) % 5, temp=0, flow=rng.poisson(3, n))
        ),
        "  no dates, 40% pasted": partial(undated, pd.concat([table[:600_000], table[:400_000]])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    warnings.simplefilter("ignore", hvi.DataWarning)
    for check, places in CHECKS.items():
        for owner, name in places:
            setattr(owner, name, timed(check, getattr(owner, name)))
    with tempfile.TemporaryDirectory() as folder:
        for name, read in cases(Path(folder)).items():
            runs = []
            for _ in range(repeats):
                SPENT.clear()
                gc.collect()
                timed("all", read)()
                runs.append(dict(SPENT))
            spent = pd.DataFrame(runs).median()
            total = spent.pop("all")
            shares = ", ".join(f"{check} {part / total:.1%}" for check, part in spent.items())
            print(f"{name:30}{total:6.2f} s   {shares}")


if __name__ == "__main__":
    main()
