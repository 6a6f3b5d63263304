"""The README's example in a fresh process: where the seconds up to its fit go.

It runs without JAX's cache on disk, and with one that an earlier process has filled. Each row is
the run of median length, from starting Python. "Then" is the rest of the example.

    python benchmarks/first_fit.py
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"
EVENTS = {
    "/jax/core/compile/jaxpr_trace_duration": "tracing",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "tracing",
    "/jax/core/compile/backend_compile_duration": "compiling",
}
COLUMNS, REPEATS = ("whole", "import", "tracing", "compiling", "then"), 5


def covered(spans: list[tuple[float, float]]) -> float:
    """The time within any of the spans, which may be nested or run side by side."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def run_example(began: float) -> None:
    import jax

    import hvi  # noqa: F401

    seconds, spans, scope = {"import": time.time() - began}, defaultdict(list), {}
    jax.monitoring.register_event_time_span_listener(
        lambda event, start, end, **_: spans[EVENTS.get(event)].append((start, end))
    )
    example = re.findall(r"```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL)[0]
    fitting, rest = re.split(r"\n(?=print\()", example, maxsplit=1)
    exec(fitting, scope)
    seconds["whole"] = time.time() - began
    seconds |= {name: covered(spans[name]) for name in ("tracing", "compiling")}
    exec(rest, scope)
    print(json.dumps(seconds | {"then": time.time() - began - seconds["whole"]}))


def in_fresh_process(folder: str, cached: bool) -> dict[str, float]:
    env = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    env |= {"JAX_COMPILATION_CACHE_DIR": folder} if cached else {}
    command = [sys.executable, Path(__file__).resolve(), str(time.time())]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    print("| cache | " + " | ".join(COLUMNS) + " |\n" + "|---" * (1 + len(COLUMNS)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(folder, cached=True)
        for label, cached in (("none", False), ("filled", True)):
            runs = [in_fresh_process(folder, cached) for _ in range(REPEATS)]
            median = sorted(runs, key=lambda run: run["whole"])[REPEATS // 2]
            print(f"| {label} | " + " | ".join(f"{median[k]:.1f}" for k in COLUMNS) + " |")


if __name__ == "__main__":
    run_example(float(sys.argv[1])) if len(sys.argv) > 1 else main()
