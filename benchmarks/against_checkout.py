"""The steps of `against_numpyro.py` in this checkout and in another, in alternating turns.

    python benchmarks/against_checkout.py OTHER [case ...]

Each checkout has a process of its own, and only one of them runs at a time.
"""

import argparse
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

TURNS = 15


def serve(name: str) -> None:
    """Run the case's fit for each line of standard input, and print its seconds a step."""
    from against_numpyro import CASES, hvi_steps

    warnings.simplefilter("ignore")
    case = CASES[name]
    run = hvi_steps(case.problem(), case.n_MC, case.steps, progress=False)
    for _ in sys.stdin:
        began = time.perf_counter()
        run()
        print((time.perf_counter() - began) / case.steps, flush=True)


def compare(name: str, checkouts: list[Path]) -> None:
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, "--serve", ".", name],
            env=os.environ | {"PYTHONPATH": str(checkout)},
            **options,
        )
        for checkout in checkouts
    ]
    seconds: list[list[float]] = [[], []]
    for _ in range(1 + TURNS):
        for worker, times in zip(workers, seconds, strict=True):
            worker.stdin.write("\n")
            times.append(float(worker.stdout.readline()))
    for worker in workers:
        worker.communicate()
    (other, this), cold = (min(times[1:]) for times in seconds), seconds[1][0] / seconds[0][0]
    print(f"| {name} | {1e6 * other:,.1f} | {1e6 * this:,.1f} | {this / other:.2f} | {cold:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("cases", nargs="*", default=["batch20", "batch200", "two_pool", "wide"])
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(*args.cases)
    if not (args.other / "hvi" / "__init__.py").is_file():
        parser.error(f"{args.other} is not a checkout of hvi")
    print("| case | other, us a step | this, us a step | ratio | ratio, compiling included |")
    print("|---" * 5 + "|")
    for name in args.cases:
        compare(name, [args.other.resolve(), Path(__file__).resolve().parents[1]])


if __name__ == "__main__":
    main()
