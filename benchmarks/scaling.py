"""How fitting and prediction scale, as ratios within one run.

    python benchmarks/scaling.py [--quick] [sites] [staged] [auto] [predict] [weights]

Each part runs in its own process, with the virtual CPU devices that it needs.
"""

import argparse
import itertools
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from models import two_pool, wide_network

import hvi
from hvi._devices.placement import places_of
from hvi._fit.feeds import stored_feed
from hvi._fit.gradient import GradientTrainer
from hvi._fit.placement import available_placements
from hvi._fit.solvers import particles_of
from hvi._fit.step import Clock
from hvi._jax.random import seed_of
from hvi.examples import double_mm

SOLVER = hvi.HybridPosteriorSolver(n_MC=12, method="gradient")


def report(what: str, value: float, most: float, unit: str, detail: str) -> None:
    verdict = "ok" if value <= most else "MISSED"
    print(f"{what:44} {value:6.2f} {unit:2} (at most {most:g}: {verdict})  {detail}", flush=True)


def step_ms(prob: Any, steps: int, gdevs: Any = None, solver: Any = SOLVER) -> np.ndarray:
    """Wall and CPU milliseconds per step of `solve`, over `steps` steps after a warm-up."""
    marks = []

    def mark(state: Any) -> bool:
        marks.append((time.perf_counter(), time.process_time()))
        return len(marks) == 6

    mark.every = steps // 5  # type: ignore[attr-defined]
    hvi.solve(prob, solver, key=0, epochs=100_000, gdevs=gdevs, callback=mark, progress=False)
    return 1e3 * np.subtract(marks[-1], marks[0]) / steps


def best_of(rounds: int, *jobs: Any) -> np.ndarray:
    """The least times of `step_ms(*job)` for each job. The jobs take turns."""
    return np.min([[step_ms(*job) for job in jobs] for _ in range(rounds)], axis=0)


def stored(folder: Path, n_site: int) -> hvi.SiteData:
    path, starts = folder / f"{n_site}.nc", range(0, n_site, 50_000)
    hvi.write_sites(path, (double_mm.synthetic(k, min(50_000, n_site - k)).data for k in starts))
    return hvi.SiteData.open(path)


def sites(quick: bool, folder: Path) -> None:
    """A step at many sites against one at 4,000, over a whole epoch of the larger set or more."""
    many, steps = (40_000, 500) if quick else (400_000, 4000)
    on_disk = [stored(folder, n_site) for n_site in (4000, many)]
    for streamed, separate in itertools.product((False, True), repeat=2):
        approx = hvi.MeanVarSepHVIApproximation() if separate else hvi.MeanHVIApproximation()
        data = [d if streamed else d.load() for d in on_disk]
        probs = [
            double_mm.problem("omit_r0", train_data=d, n_batch=200, approx=approx) for d in data
        ]
        small, large = best_of(2 if quick else 3, *((prob, steps) for prob in probs))
        what = f"{many:,} / 4,000 sites, {'NetCDF' if streamed else 'memory'}"
        detail = f"{large[0]:.3f} / {small[0]:.3f} ms; CPU time {large[1] / small[1]:.2f} x"
        report(what + ", own variances" * separate, large[0] / small[0], 2, "x", detail)


def staged(quick: bool, folder: Path) -> None:
    """The time that a step gains from having its stages on two devices."""
    prob, steps = double_mm.problem("omit_r0"), 500 if quick else 4000
    solver, apart = hvi.HybridPosteriorSolver(n_MC=3), hvi.GDevs(*jax.devices("cpu"))
    fused, split = best_of(3, *((prob, steps, gdevs, solver) for gdevs in (None, apart)))
    detail = f"{split[0]:.3f} - {fused[0]:.3f} ms; CPU time {split[1] - fused[1]:.2f} ms"
    report("staged - fused, batch 20, 3 draws", split[0] - fused[0], 0.5, "ms", detail)


def auto(quick: bool, folder: Path) -> None:
    """The placement that "auto" takes against the best one, each timed in a fit of its own."""
    cases = [("DoubleMM", double_mm.problem("omit_r0"), 1000 if quick else 5000)]
    if not quick:
        cases += [("two pools", two_pool(), 100), ("wide network", wide_network(), 100)]
    for name, prob, steps in cases:
        chosen = hvi.solve(prob, SOLVER, key=0, epochs=0, gdevs="auto").info.devices
        fixed = available_placements(prob)
        used = [hvi.solve(prob, SOLVER, key=0, epochs=0, gdevs=g).info.devices for g in fixed]
        times = best_of(3, *((prob, steps, gdevs) for gdevs in fixed))[:, 0]
        detail = f"{chosen['P']}; all: {', '.join(f'{t:.3f}' for t in times)} ms"
        report(f"auto / best, {name}", times[used.index(chosen)] / times.min(), 1.1, "x", detail)
        if not quick:
            hvi.compare_placements(prob, SOLVER)


def predict(quick: bool, folder: Path) -> None:
    """Peak resident memory of summarising 200 draws at new sites, in memory and to disk."""
    data = stored(folder, 50_000 if quick else 1_000_000)
    prob = double_mm.problem("omit_r0", "site_effects")
    prob = hvi.solve(prob, hvi.HybridPosteriorSolver(), key=0).probo
    for where, path in (("to NetCDF", folder / "summary.nc"), ("in memory", None)):
        began = time.perf_counter()
        hvi.predict_summary(0, prob, data, n_sample_pred=200, path=path)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        detail = f"{time.perf_counter() - began:.0f} s"
        report(f"peak, {len(data):,} sites x 200, {where}", peak / 1e9, 2, "GB", detail)


def step_bytes(prob: Any, mover: Any) -> np.ndarray:
    """On the fullest device: the weights, the optimiser's state, and all of the compiled step."""
    particles = particles_of(SOLVER, prob.model, places_of(hvi.GDevs(mover, mover)))
    feed = stored_feed(prob, particles, seed := seed_of(0))
    fit = GradientTrainer(prob, SOLVER, particles, seed, feed)
    carry, times = fit.state.carry, np.array(Clock(0, 0, 1), np.int32)
    step = fit.engine.compiled({}).lower(carry, fit.constants, fit.make_block(0), times)
    sizes = step.compile().memory_analysis()
    fit.close()
    held = [
        sum(max(shard.data.nbytes for shard in a.addressable_shards) for a in jax.tree.leaves(part))
        for part in (carry.shared, carry.state)
    ]
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return np.array([*held, sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + results])


def weights(quick: bool, folder: Path) -> None:
    """One device's bytes with the weights split over four, against those of a device alone."""
    width = 1023 if quick else 2047  # four does not divide it

    def g(key: Any, n_in: int, n_out: int) -> hvi.MLP:
        return hvi.MLP.create(key, [n_in, *[width] * 5, n_out])

    prob = double_mm.problem("omit_r0", n_batch=200).replace(g=g)
    alone = step_bytes(prob, hvi.identity)
    for split in (["weights"], ["weights", "sites"]):
        each = zip(step_bytes(prob, hvi.device_mesh(split=split)), alone, strict=True)
        for what, most, (own, whole) in zip(
            ("weights", "optimiser", "step"), (0.26, 0.26, 0.3), each, strict=True
        ):
            detail = f"{own / 1e6:.1f} / {whole / 1e6:.1f} MB"
            report(f"{what}, split by {' and '.join(split)}", own / whole, most, "x", detail)


PARTS = {
    "sites": (sites, 1),
    "staged": (staged, 2),
    "auto": (auto, 2),
    "predict": (predict, 1),
    "weights": (weights, 4),
}


def run(name: str, quick: bool) -> None:
    part, n_device = PARTS[name]
    jax.config.update("jax_num_cpu_devices", n_device)
    warnings.simplefilter("ignore", hvi.ConvergenceWarning)
    with tempfile.TemporaryDirectory() as folder:
        part(quick, Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; the default is all")
    parser.add_argument("--quick", action="store_true", help="fewer sites and steps")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    print(f"JAX {jax.__version__}, {multiprocessing.cpu_count()} cores", flush=True)
    for name in options.parts or PARTS:
        process = multiprocessing.get_context("spawn").Process(
            None, run, args=(name, options.quick)
        )
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"The part {name} failed.")


if __name__ == "__main__":
    main()
