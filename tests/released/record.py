"""Record what a release gives for the cases, and the files that it writes.

    git worktree add ../release RELEASE
    PYTHONPATH=../release python tests/released/record.py

Only what is missing is added: a new case, file or public name. What has been recorded stays, since
the tests exist to notice that it changed. Where a method is changed on purpose, name the cases to
record again, as in `record.py online hmc`.
"""

import json
import sys

import jax
import numpy as np
import released_api
import released_cases as cases
import released_files as files

import hvi


def stop_at(step):
    def callback(state):
        return state.step >= step

    return callback


def write_files():
    for name, saved in files.SAVED.items():
        if not (cases.FILES / name).exists():
            saved.write(cases.FILES / name)
    for name, sites in files.STORES.items():
        if not (cases.FILES / name).exists():
            sites().write(cases.FILES / name)
    for name, fit in (files.BY_GRADIENTS | {"through_time": files.THROUGH_TIME}).items():
        path = cases.FILES / f"{name}.ckpt"
        if not path.exists():
            assert fit.run(checkpoint=path, callback=stop_at(fit.step)).info.steps == fit.step


def write_results(again):
    results = dict(np.load(cases.RESULTS)) if cases.RESULTS.exists() else {}
    whole = {
        f"uninterrupted {name}": lambda fit=fit: files.of_long_fit(fit.run())
        for name, fit in files.BY_GRADIENTS.items()
    }
    for name in files.SAVED:
        whole[f"points of {name}"] = lambda name=name: files.points(name, files.opened(name))
        whole[f"moments of {name}"] = lambda name=name: files.moments(name, files.opened(name))
    before, results = results, {k: a for k, a in results.items() if k.split("/")[0] not in again}
    known = {key.split("/")[0] for key in results}
    for name, case in (cases.CASES | whole).items():
        if name not in known:
            print(name, flush=True)
            results |= cases.arrays(case(), name)
    if again or results.keys() != before.keys():
        np.savez_compressed(cases.RESULTS, **results)


def write_signatures():
    path, found = released_api.SIGNATURES, released_api.public_api()
    found = {k: v for k, v in found.items() if k.rpartition(".")[2] not in released_api.INTERNAL}
    found |= json.loads(path.read_text()) if path.exists() else {}
    lines = (f"{json.dumps(name)}: {json.dumps(found[name])}" for name in sorted(found))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_enable_x64", True)
    print(f"Recording {hvi.__file__} with JAX {jax.__version__}")
    write_signatures()
    write_files()
    write_results(sys.argv[1:])
