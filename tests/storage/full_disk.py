"""Run every writer under limits on a file's size, in a process of its own: `full_disk.py FOLDER`.

The limits rise from nothing to enough, so that each kind of write is the first to fail at some.
"""

import errno
import resource
import sys
import time
from pathlib import Path

import numpy as np
from support import toys
from support.common import as_fitted

import hvi

N_LIMIT = 12


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def check(folder, write):
    folder.mkdir()
    write(folder)
    before, failures = contents(folder), 0
    largest = max(len(content or "") for content in before.values())
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit in np.linspace(0, largest - 1, N_LIMIT).astype(int).tolist():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
        try:
            write(folder)
        except OSError as error:
            assert error.errno == errno.EFBIG and str(folder) in str(error), (limit, error)
            failures += 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        time.sleep(0.01)  # for any write that is still under way
        assert contents(folder) == before, (folder, limit)
    assert failures == N_LIMIT, (folder, failures)


def main(root):
    data, prob = toys.sites(100), as_fitted(toys.problem())
    pred = hvi.predict_hvi(0, prob, n_sample_pred=20)
    streamed = {"n_sample_pred": 20, "chunk_size": 6, "draws": True}
    writers = {
        "draws.nc": lambda path: hvi.to_netcdf(path, pred, prob.train_data),
        "sites.nc": data.write,
        "sites.zarr": data.write,
        "sites": data.write,
        "pred.nc": lambda path: hvi.predict_summary(0, prob, path=path, **streamed),
        "pred.zarr": lambda path: hvi.predict_summary(0, prob, path=path, **streamed),
        "set_{}": lambda path: hvi.simulate(0, prob, n_set=3, path=path),
        "fit.hvi": lambda path: hvi.save(path, prob),
        "fit.hvix": lambda path: hvi.julia.save_exchange(path, prob),
    }
    for name, write in writers.items():
        check(root / name, lambda folder, name=name, write=write: write(folder / name))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
