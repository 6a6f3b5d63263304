"""All that needs a GPU, in under ten minutes: the `gpu` tests, and then timings.

    python benchmarks/gpu.py [--out gpu.jsonl] [--rehearse] [item ...]
    python benchmarks/gpu.py --count

| item | times |
|---|---|
| tests | nothing: it runs `tests/gpu` |
| camels/M-P | HBV's posterior at 100 catchments x 1,827 days, and the calls that follow a fit |
| catchments/N-D | the same posterior at N simulated catchments |
| decays/N-D | a posterior at N sites with 12 observations and two parameters |
| baseline/D | `baseline.py dpl 100 600`, a point fit of the 100 catchments in plain JAX |
| double_mm/M-P, wide/M-P | steps of the cases "batch200" and "wide" of against_numpyro.py |
| double_mm/numpyro-D, wide/numpyro-D | the same steps in NumPyro |
| gradient/HOW | HBV's gradient on the GPU: as hvi's kernels, or by vmap and XLA's loop |

`--count` needs no GPU. It counts the kernels of a visit to 10,000 catchments: see absent_gpu.py.

M is the network's device, P the process model's, and D that of everything: "cpu" or "gpu".
What runs on the CPU alone gets two cores.
Without ../shared/data/camels_gb the catchments are simulated, and there is no baseline.

Each item has a process and a time limit of its own, and the most valuable come first. Each result
is printed, and appended to a file of JSON lines, as it comes. So is a failure or a timeout, which
stops nothing else but makes the exit status 1. `cold_s` includes compiling.
"""

import argparse
import contextlib
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

# JAX is imported only in the children, so that this process holds nothing on the GPU.
ROOT = Path(__file__).resolve().parents[1]
CAMELS = ROOT.parent / "shared" / "data" / "camels_gb"
DEADLINE, LEAST_SECONDS, LAST_LINES = 560, 8, 25
CPU_CORES = 2
MARK = "result: "
Record = dict[str, Any]

# The most valuable first, each with its limit in seconds.
LIMITS = {
    "tests": 150,
    "camels/gpu-gpu": 120,
    "catchments/1000-gpu": 90,
    "gradient/kernels": 40,
    "gradient/vmap": 40,
    "baseline/gpu": 60,
    "double_mm/gpu-gpu": 30,
    "double_mm/numpyro-gpu": 30,
    "wide/gpu-gpu": 30,
    "wide/numpyro-gpu": 30,
    "decays/200000-gpu": 90,
    "camels/cpu-gpu": 120,
    "camels/cpu-cpu": 400,
    "baseline/cpu": 25,
    "double_mm/cpu-cpu": 30,
    "wide/cpu-cpu": 30,
    "wide/gpu-cpu": 30,
    "decays/200000-cpu": 180,
    "catchments/10000-gpu": 300,
    "catchments/1000-cpu": 500,
}


class Sizes(NamedTuple):
    """How much work the items do. `lanes` are pairs of draws and sites."""

    n_site: int = 100
    n_day: int = 1827
    epochs: int | None = None
    baseline_steps: int = 600
    width: int = 512
    most_steps: int = 1000
    most_sites: int = sys.maxsize
    lanes: tuple[tuple[int, int], ...] = ((16, 100), (16, 4000))
    repeats: int = 3


TINY = Sizes(
    n_site=4, n_day=430, epochs=4, baseline_steps=3, width=16, most_steps=8, most_sites=4,
    lanes=((2, 4),), repeats=1,
)  # fmt: skip


class Bench(NamedTuple):
    """The measurements, which run in a child."""

    rehearse: bool

    @property
    def sizes(self) -> Sizes:
        return TINY if self.rehearse else Sizes()

    def device(self, kind: str) -> Any:
        import hvi

        if kind == "cpu":
            return hvi.cpu_device().device
        return (hvi.cpu_device(1) if self.rehearse else hvi.gpu_device(force=True)).device

    def gdevs(self, placement: str) -> Any:
        import hvi

        return hvi.GDevs(*map(self.device, placement.split("-")))

    def timed(self, run: Callable[[], Any]) -> tuple[Any, float, float]:
        """The result of `run`, the seconds of its first call, and the least of the later ones."""
        seconds = []
        for _ in range(1 + self.sizes.repeats):
            began, result = time.perf_counter(), run()
            seconds.append(time.perf_counter() - began)
        return result, seconds[0], min(seconds[1:])

    def machine(self, _: str) -> Iterator[Record]:
        card = self.device("gpu")
        yield {
            "card": f"none; {card} stands in" if self.rehearse else card.device_kind,
            "cores": getattr(os, "process_cpu_count", os.cpu_count)(),
            "versions": {
                "python": sys.version.split()[0],
                "backend": " ".join(card.client.platform_version.split()),
                **{name: metadata.version(name) for name in ("jax", "jaxlib", "numpyro")},
            },
        }

    def _camels(self, name: str, period: str) -> Any:
        """The "gauged" or "ungauged" ones, over the period "TRAIN" or "TEST"."""
        import hvi
        from hvi.examples import hbv

        n_site, n_day = self.sizes.n_site, self.sizes.n_day
        if not CAMELS.is_dir():
            return hbv.synthetic(int(name == "ungauged"), n_site, n_day)
        task = runpy.run_path(str(CAMELS / "hbv.py"))
        dataset, covariates = task["load"](name, task[period], n_site)
        return hvi.SiteData.from_xarray(
            dataset.isel(time=slice(n_day if self.rehearse else None)),
            site="gauge_id",
            covariates=covariates,
            drivers=["precipitation", "temperature", "pet"],
            observed=["discharge"],
        )

    def _fitted(self, prob: Any, gdevs: Any) -> tuple[Any, Record]:
        import hvi

        began = time.perf_counter()
        solver = hvi.HybridPosteriorSolver()
        fit = hvi.solve(prob, solver, key=0, epochs=self.sizes.epochs, gdevs=gdevs)
        seconds = time.perf_counter() - began
        if fit.info.reason == "non_finite":
            raise FloatingPointError(fit.info.message)
        told = {name: getattr(fit.info, name) for name in ("steps", "reason", "time_loop")}
        return fit, {"cold_s": seconds, "first_step_s": fit.info.compile_seconds, **told}

    def camels(self, placement: str) -> Iterator[Record]:
        import jax
        import numpy as np

        import hvi
        from hvi.examples import hbv

        gdevs = self.gdevs(placement)
        fit, record = self._fitted(hbv.problem(self._camels("gauged", "TRAIN")), gdevs)
        yield {"data": "CAMELS-GB" if CAMELS.is_dir() else "simulated", **record}
        if gdevs.gdev_M != gdevs.gdev_P:
            return
        later = self._camels("gauged", "TEST")
        calls = {
            "predict_hvi": partial(hvi.predict_hvi, 0, fit),
            "predict_summary": partial(hvi.predict_summary, 0, fit),
            "loo": partial(hvi.loo, 0, fit),
            "check": partial(hvi.check, 0, fit),
            "score": partial(hvi.score, 0, fit, later, sites="fitted", by="site"),
        }
        for name, call in calls.items():
            seconds = []
            for _ in range(2):
                began = time.perf_counter()
                result = jax.block_until_ready(call(gdevs=gdevs))
                seconds.append(time.perf_counter() - began)
            yield {"call": name, "cold_s": seconds[0], "warm_s": seconds[1]}
        yield {name: float(np.nanmedian(getattr(result, name))) for name in ("nse", "coverage")}

    def _sized(self, variant: str) -> tuple[int, Any]:
        n_site, kind = variant.split("-")
        return min(int(n_site), self.sizes.most_sites), self.gdevs(f"{kind}-{kind}")

    def catchments(self, variant: str) -> Iterator[Record]:
        import jax

        from hvi.examples import hbv

        n_site, gdevs = self._sized(variant)
        with jax.default_device(self.device("cpu")):
            prob = hbv.problem(hbv.synthetic(0, n_site, self.sizes.n_day))
        yield self._fitted(prob, gdevs)[1]

    def decays(self, variant: str) -> Iterator[Record]:
        import jax.numpy as jnp
        import numpy as np
        import numpyro.distributions as dist

        import hvi

        n_site, gdevs = self._sized(variant)
        rng = np.random.default_rng(0)
        xM = rng.normal(size=(n_site, 4))
        t = np.linspace(0.2, 5, 12)[None]
        size = np.exp(rng.normal(0.3 * xM[:, :1], 0.2))
        rate = np.exp(rng.normal(0.3 * np.tanh(xM[:, 1:2]) - 1, 0.2))
        prob = hvi.HybridProblem(
            f=lambda theta, x: theta["size"] * jnp.exp(-theta["rate"] * x["t"]),
            train_data=hvi.SiteData(xM, {"t": t}, rng.normal(size * np.exp(-rate * t), 0.05), 0.05),
            theta_M={"size": 1.0, "rate": 0.4},
            priors={"size": dist.LogNormal(0, 1), "rate": dist.LogNormal(-1, 1)},
        )
        yield self._fitted(prob, gdevs)[1]

    def _steps(self, name: str, variant: str, **settings: Any) -> Iterator[Record]:
        import jax
        import numpy as np
        from against_numpyro import CASES, hvi_steps, numpyro_steps

        case = CASES[name]
        with jax.default_device(self.device("cpu")):
            prob = case.problem(**settings)
        work = prob, case.n_MC, min(case.steps, self.sizes.most_steps)
        if variant.startswith("numpyro-"):
            with jax.default_device(self.device(variant.removeprefix("numpyro-"))):
                losses, cold, warm = self.timed(numpyro_steps(*work))
        else:
            run = hvi_steps(*work, progress=False, gdevs=self.gdevs(variant))
            losses, cold, warm = self.timed(lambda: run().losses)
        if not np.isfinite(losses).all():
            raise FloatingPointError("Some losses are not finite.")
        yield {"cold_s": cold, "steps": len(losses), "step_s": warm / len(losses)}

    def double_mm(self, variant: str) -> Iterator[Record]:
        return self._steps("batch200", variant)

    def wide(self, variant: str) -> Iterator[Record]:
        return self._steps("wide", variant, width=self.sizes.width)

    def gradient(self, layout: str) -> Iterator[Record]:
        """`norm` is the gradient's, on which all layouts should agree."""
        import jax
        import numpy as np

        from hvi._jax.loops.one_kernel import OneKernel
        from hvi._model.process import Call
        from hvi.examples import hbv

        looping = OneKernel(self.device("gpu"))

        def loss(theta: Any, x: Any) -> Any:
            if layout == "vmap":
                y = jax.vmap(jax.vmap(hbv.model), (0, None))(theta, x)
            else:
                x = {name: a.T[:, None] for name, a in x.items()}
                call = Call("float32", loss=True, looping=looping)
                y = hbv.model.run(call, theta, x, theta["FC"].shape)
            return (y["discharge"] ** 2).mean()

        def run(arguments: Any) -> Any:
            return jax.block_until_ready(slope(*arguments))

        with jax.default_device(self.device("cpu")):
            weather = hbv.synthetic(0, 4, self.sizes.n_day).xP
        slope, rng = jax.jit(jax.grad(loss)), np.random.default_rng(0)
        for n_MC, n_site in self.sizes.lanes:
            theta = {k: v * rng.uniform(0.9, 1.1, (n_MC, n_site)) for k, v in hbv.START.items()}
            x = {name: np.resize(a, (n_site, self.sizes.n_day)) for name, a in weather.items()}
            arguments = jax.device_put(jax.tree.map(np.float32, (theta, x)), self.device("gpu"))
            found, cold, warm = self.timed(partial(run, arguments))
            if not np.isfinite(norm := np.linalg.norm(np.stack(jax.tree.leaves(found)))):
                raise FloatingPointError("The gradient is not finite.")
            yield {
                "lanes": n_MC * n_site,
                "days": self.sizes.n_day,
                "cold_s": cold,
                "gradient_s": warm,
                "lane_day_ns": 1e9 * warm / (n_MC * n_site * self.sizes.n_day),
                "norm": float(norm),
            }


def command(item: str, rehearse: bool) -> list[str]:
    """Python's arguments for an item."""
    if item == "tests":
        workers = "0" if rehearse else "8"
        options = ["-q", "--tb=short", "-rfE", "-n", workers, "--dist", "load"]
        return ["-m", "pytest", "tests/gpu", "-m", "gpu", *options]
    if item.startswith("baseline/"):
        sizes = Bench(rehearse).sizes
        return [
            "-B",
            str(CAMELS / "baseline.py"),
            "dpl",
            f"{sizes.n_site}",
            f"{sizes.baseline_steps}",
        ]
    return [str(Path(__file__).resolve()), "--child", item, *["--rehearse"] * rehearse]


def is_on_cpu(item: str) -> bool:
    return "cpu" in item and "gpu" not in item


def environment(item: str, rehearse: bool) -> dict[str, str]:
    """No memory is set aside on the GPU, and no timing finds compiled programs."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    found = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
    found["PYTHONPATH"] = paths
    if item != "tests":
        found["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    if rehearse or is_on_cpu(item):
        found["JAX_PLATFORMS"] = "cpu"
    return found | ({"JAX_NUM_CPU_DEVICES": "2"} if rehearse else {})


def read_off(item: str, output: str) -> Record:
    """The result of a program that prints its own."""
    if item == "tests":
        counts = re.findall(r"(\d+) (passed|failed|skipped|error)", output.rpartition("\n")[2])
        return {name: int(count) for count, name in counts}
    patterns = {
        "cold_s": r"wall (\d+) s",
        "step_s": r"([\d.]+) s/step",
        "nse_gauged": r" gauged +NSE (\S+)",
        "nse_ungauged": r" ungauged +NSE (\S+)",
    }
    return {k: float(found[1]) for k, p in patterns.items() if (found := re.search(p, output))}


def results(item: str, limit: float, rehearse: bool) -> Iterator[Record]:
    """Run an item in a process of its own, and give each result as it comes."""
    began, lines = time.monotonic(), []
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[-CPU_CORES:]))
    pinned = ["taskset", "--cpu-list", cores] if is_on_cpu(item) else []
    child = subprocess.Popen(
        [*pinned, sys.executable, *command(item, rehearse)],
        cwd=ROOT,
        env=environment(item, rehearse),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # so that pytest's workers end with it
    )

    def end() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)

    timer = threading.Timer(limit, end)
    timer.start()
    try:
        for line in child.stdout or ():
            if line.startswith(MARK):
                yield {"status": "ok", **json.loads(line.removeprefix(MARK))}
            elif line.strip():
                lines.append(line.rstrip())
        child.wait()
    finally:
        timer.cancel()
        if child.poll() is None:
            end()
    seconds, foreign = time.monotonic() - began, item.startswith(("tests", "baseline/"))
    last = {"process_s": seconds} | (read_off(item, "\n".join(lines)) if foreign else {})
    if child.returncode:
        status = "timeout" if seconds >= limit else "failed"
        yield {"status": status, "exit": child.returncode, **last, "lines": lines[-LAST_LINES:]}
    elif foreign:
        yield {"status": "ok", **last}


def report(item: str, result: Record, machine: Record, out: Path) -> None:
    with out.open("a") as file:
        print(json.dumps({"item": item, **result, **machine}), file=file)
    shown = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in result.items()}
    status, lines = shown.pop("status"), shown.pop("lines", [])
    first = f"{item:<22} {status:<8}" + ", ".join(f"{k} {v}" for k, v in shown.items())
    print(first, *lines, sep="\n    ", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    out = Path(os.environ.get("OUT", ""), "gpu.jsonl")
    parser.add_argument("items", nargs="*", help="starts of names, such as camels; default: all")
    parser.add_argument("--out", type=Path, default=out, help="default: gpu.jsonl, in $OUT if set")
    parser.add_argument("--deadline", type=float, default=DEADLINE, help="seconds in all")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes, and a second CPU device for the GPU"
    )
    parser.add_argument("--count", action="store_true", help="count kernels, with no GPU")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.count:
        from absent_gpu import kernels_of_a_visit

        print(*map(json.dumps, kernels_of_a_visit(10_000, Sizes().n_day)), sep="\n")
        return 0
    if args.child:
        kind, _, variant = args.child.partition("/")
        for result in getattr(Bench(args.rehearse), kind)(variant):
            print(f"\n{MARK}{json.dumps(result)}", flush=True)
        return 0
    if unknown := [a for a in args.items if not any(item.startswith(a) for item in LIMITS)]:
        parser.error(f"No item starts with {unknown[0]!r}. Choose from {', '.join(LIMITS)}.")

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # ends the child too
    deadline = time.monotonic() + args.deadline
    *_, machine = results("machine", min(60, args.deadline), args.rehearse)
    if (status := machine.pop("status")) != "ok":
        reason = machine["lines"][-1] if status == "failed" and machine["lines"] else status
        sys.exit(f"This needs a GPU, and found none. To try it without, add --rehearse.\n{reason}")
    machine["rehearsal"] = args.rehearse
    args.out.parent.mkdir(parents=True, exist_ok=True)
    print(json.dumps(machine), f"Results go to {args.out}.", sep="\n", flush=True)

    failed = False
    for item in (item for item in LIMITS if item.startswith(tuple(args.items) or "")):
        left = deadline - time.monotonic()
        if item.startswith("baseline/") and not CAMELS.is_dir():
            found: Any = [{"status": "skipped", "why": "../shared/data/camels_gb is absent"}]
        elif left < LEAST_SECONDS:
            found = [{"status": "skipped", "why": "no time is left; name it in another run"}]
        else:
            found = results(item, min(LIMITS[item], left), args.rehearse)
        for result in found:
            report(item, result, machine, args.out)
            failed |= result["status"] in ("failed", "timeout")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
