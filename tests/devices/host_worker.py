"""One of two processes on loopback: `host_worker.py RANK PORT FOLDER TASK...`."""

import functools
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from support import internals
from support import placement_checks as check

import hvi

SOLVER, EPOCHS = hvi.HybridPosteriorSolver(n_MC=5), 8


@functools.cache
def problem(folder):
    return check.problem(effects=True).replace(train_data=hvi.SiteData.open(folder / "sites.nc"))


def fit(folder, prob=None, **options):
    options = {"epochs": EPOCHS, "gdevs": check.both(hvi.device_mesh())} | options
    return check.solve_quietly(prob or problem(folder), SOLVER, **options)


def values(found):
    return check.flat(check.fitted_values(found)).tolist()


def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def plain(rank, folder):
    return values(fit(folder))


def by_messages(rank, folder, gdevs=None):
    """A fit of site effects with derived weights, and the sites that its steps read."""
    prob = problem(folder).replace(approx=hvi.SiteEffectsApproximation(), likelihood_weight="auto")
    read, before, load = [], [], hvi.SiteData.load

    def noted(data, which):
        if data.on_disk:
            read.extend(np.arange(data.n_site)[which].tolist())
        return load(data, which)

    options = {"gdevs": gdevs} if gdevs else {}
    with mock.patch.object(hvi.SiteData, "load", noted):
        found = fit(folder, prob, callback=lambda _: before.append(len(read)), **options)
    return {"values": values(found), "read": sorted(set(read[before[0] : before[-1]]))}


def reads(rank, folder):
    read, batch = internals.first_reads(problem(folder), SOLVER, check.both(hvi.device_mesh()))
    return {"read": read, "batch": batch}


def one_sided(rank, folder):
    """Things that happen to process 1 alone, and a clock that runs slow there."""

    def press(state):
        if state.step == 4:
            signal.raise_signal(signal.SIGINT)

    def ended(callback):
        info = fit(folder, callback=callback if rank else None).info
        return info.reason, info.steps

    fit(folder, checkpoint=folder / "only0.npz")
    return {
        "stop": ended(lambda state: time.sleep(0.3) or state.step == 4),
        "press": ended(press),
        "raise": error_of(lambda: ended(lambda state: 1 / 0)),
        "key": error_of(lambda: fit(folder, key=rank)),
        "path": error_of(lambda: fit(folder, checkpoint=folder / f"only{rank}.npz")),
        "foreign": error_of(lambda: fit(folder, gdevs=hvi.GDevs(jax.devices()[2 - 2 * rank]))),
    }


def everything(rank, folder, gdevs=None):
    """Other placements and calls, from data in memory."""
    mesh, found = hvi.device_mesh(), []
    prob = check.problem(effects=True).replace(test_data=check.sites(5, seed=1))
    by_particle = hvi.device_mesh(split="particles")
    for used in [gdevs] * 2 if gdevs else [hvi.GDevs(gdev_P=mesh), hvi.GDevs(mesh, by_particle)]:
        fitted = fit(folder, prob, gdevs=used, patience=3)
        terms = hvi.elbo_components(0, fitted.probo, n_MC=5, gdevs=used, gradient=True)
        found += [check.fitted_values(fitted), vars(terms), check.predictions(fitted.probo, used)]
        path = folder / ("alone.nc" if gdevs else "hosts.nc")
        hvi.predict_summary(1, fitted.probo, n_sample_pred=5, noise=True, gdevs=used, path=path)
    return check.flat(found).tolist()


def killed(rank, folder):
    def die(state):
        time.sleep(0.4)  # so that checkpoints fall due
        if rank == 1 and state.step == 8:
            os.kill(os.getpid(), signal.SIGKILL)

    fit(folder, callback=die, checkpoint=folder / "fit.npz")


def resumed(rank, folder, **options):
    steps = []
    found = fit(
        folder, callback=lambda s: steps.append(s.step), checkpoint=folder / "fit.npz", **options
    )
    return {"first": steps[0], "values": values(found)}


def main(rank, port, folder, *tasks):
    from jaxlib import _jax

    rank, address, folder = int(rank), f"127.0.0.1:{port}", Path(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Gloo would otherwise listen on the address of the machine's name.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(
        address,
        2,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=20,
        shutdown_timeout_seconds=10 if "killed" not in tasks else 1,
    )
    for task in tasks:
        found = globals()[task](rank, folder)
        (folder / f"{task}{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
