"""What hvi's two rewrites of a user's code gain: a step with each, and without, in one run.

    python benchmarks/shortcuts.py

Without the first, `vmap` maps the process model over the sites. Without the second, an optimiser
sees each array under its name, not all of them as one vector.
"""

import contextlib
import time
import warnings
from unittest import mock

import jax
from against_numpyro import CASES, hvi_steps

WITHOUT = {
    "both": None,
    "sites kept last": "hvi._jax.trailing._is_plain",
    "one vector for the optimiser": "hvi._fit.optimiser.is_elementwise",
}


def main() -> None:
    warnings.simplefilter("ignore")
    print(f"JAX {jax.__version__}")
    print("| case | us a step | without " + " | without ".join([*WITHOUT][1:]) + " |")
    print("|---" * 4 + "|")
    for name in ("batch20", "batch200"):
        case, runs = CASES[name], []
        for target in WITHOUT.values():
            runs.append(hvi_steps(case.problem(), case.n_MC, case.steps, progress=False))
            with mock.patch(target, return_value=False) if target else contextlib.nullcontext():
                runs[-1]()  # each problem keeps the code that it compiles here
        best = [float("inf")] * len(runs)
        for _ in range(15):
            for k, run in enumerate(runs):
                began = time.perf_counter()
                run()
                best[k] = min(best[k], time.perf_counter() - began)
        ratios = " | ".join(f"{seconds / best[0]:.2f}x" for seconds in best[1:])
        print(f"| {name} | {1e6 * best[0] / case.steps:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
