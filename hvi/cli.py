"""The command line: `hvi demo` and `hvi devices`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import jax

import hvi
from hvi._demo import FIGURE, demo
from hvi._devices.movers import local_cpus, local_gpus, why_no_cpu, why_no_gpu


def devices() -> None:
    """List the devices that JAX sees, each with its mover."""
    cpus, gpus = local_cpus(), local_gpus()
    if not (cpus or gpus):
        raise SystemExit(why_no_cpu())
    print(f"hvi {hvi.__version__}, JAX {jax.__version__}, default backend {jax.default_backend()}")
    for kind, found in (("cpu", cpus), ("gpu", gpus)):
        for i, device in enumerate(found):
            print(f"  hvi.{kind}_device({i})   {device.device_kind}")
    if not cpus:
        print(why_no_cpu())
    elif gpus:
        print(
            "Pass gdevs=hvi.GDevs(gdev_M=hvi.gpu_device(), gdev_P=hvi.gpu_device()) to use a GPU."
        )
    else:
        print(why_no_gpu())


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or on the command line."""
    parser = argparse.ArgumentParser(prog="hvi", description="Hybrid variational inference.")
    parser.add_argument("--version", action="version", version=f"hvi {hvi.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    example = commands.add_parser("demo", help="fit an example, and compare it with the truth")
    example.add_argument("--seed", type=int, default=0, help="the seed of the data and the fit")
    example.add_argument("--plot", default=FIGURE, help="the figure's file (default: %(default)s)")
    commands.add_parser("devices", help="list the devices that JAX sees")
    args = parser.parse_args(argv)
    if args.command == "demo":
        if not Path(args.plot).parent.is_dir():
            parser.error(f"--plot {args.plot}: there is no such folder. Make it, or name another.")
        demo(args.seed, args.plot)
    else:
        devices()
    return 0
