"""The command line: `hvi demo` and `hvi devices`."""

import argparse
import time
from collections.abc import Sequence

import jax
import numpy as np

import hvi
from hvi._devices.movers import CPU_HELP, GPU_HELP, local_cpus, local_gpus
from hvi.examples import double_mm


def demo(seed: int) -> None:
    """Fit DoubleMM, predict, and print what was recovered beside the truth."""
    began = time.perf_counter()
    prob, truth = double_mm.problem("omit_r0", key=seed), double_mm.synthetic(seed)
    print("DoubleMM: y = r0 + r1 * S1 / (K1 + S1) * S2 / (K2 + S2)")
    print(f"Fitting the global K2, and r1 and K1 at {prob.n_site} simulated sites ...", flush=True)
    fit = hvi.solve(prob, hvi.HybridPosteriorSolver(n_MC=4), key=seed)
    pred = hvi.predict_hvi(seed, fit.probo, n_sample_pred=400)
    theta_P, theta_M = np.asarray(pred.theta_P), np.asarray(pred.theta_M)
    print(f"Stopped ({fit.info.reason}) after {fit.info.steps:,} steps.\n")
    print(f"{'parameter':<14}{'true':>8}{'estimate':>10}   90% interval")
    rows = [("K2", truth.theta["K2"][0], theta_P[:, 0])]
    for j, name in enumerate(prob.theta_M):
        rows += [(f"{name}, site {i}", truth.theta[name][i], theta_M[:, i, j]) for i in range(3)]
    for label, true, draws in rows:
        low, median, high = np.quantile(draws, [0.05, 0.5, 0.95])
        print(f"{label:<14}{true:>8.3f}{median:>10.3f}   {low:.3f} to {high:.3f}")
    print()
    for j, name in enumerate(prob.theta_M):
        r = np.corrcoef(truth.theta[name], theta_M[:, :, j].mean(axis=0))[0, 1]
        print(f"{name} over all sites: correlation of estimate and truth {r:.3f}")
    error = np.sqrt(np.mean((np.asarray(pred.y).mean(axis=0) - truth.y) ** 2))
    print(f"RMSE of the noise-free y: {error:.4f} (the noise's sd is {double_mm.NOISE_SD})")
    print("The site priors count at every site, so they pull on K2. Site effects avoid that.")
    print(f"Fitted and predicted in {time.perf_counter() - began:.1f} s.")


def devices() -> None:
    """List the devices that JAX sees, each with its mover."""
    cpus, gpus = local_cpus(), local_gpus()
    print(f"hvi {hvi.__version__}, JAX {jax.__version__}, default backend {jax.default_backend()}")
    for kind, found in (("cpu", cpus), ("gpu", gpus)):
        for i, device in enumerate(found):
            print(f"  hvi.{kind}_device({i})   {device.device_kind}")
    if not cpus:
        print(CPU_HELP)
    elif gpus:
        print(
            "Pass gdevs=hvi.GDevs(gdev_M=hvi.gpu_device(), gdev_P=hvi.gpu_device()) to use a GPU."
        )
    else:
        print(f"JAX sees no GPU. {GPU_HELP}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or on the command line."""
    parser = argparse.ArgumentParser(prog="hvi", description="Hybrid variational inference.")
    parser.add_argument("--version", action="version", version=f"hvi {hvi.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="fit an example, and compare it with the truth").add_argument(
        "--seed", type=int, default=0, help="the seed of the data and the fit"
    )
    commands.add_parser("devices", help="list the devices that JAX sees")
    args = parser.parse_args(argv)
    if args.command == "demo":
        demo(args.seed)
    else:
        devices()
    return 0
