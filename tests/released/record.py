"""Record what a release gives for the cases, and the files that it writes.

    git worktree add ../release RELEASE
    PYTHONPATH=../release python tests/released/record.py

Only what is missing is added: a new case, file or public name. What has been recorded stays, since
the tests exist to notice that it changed. Where a method is changed on purpose, name the cases to
record again, as in `record.py online hmc`.
"""

import dataclasses
import json
import sys

import jax
import numpy as np
import released_api
import released_cases as cases

import hvi


def stop_at(step):
    def callback(state):
        return state.step >= step

    return callback


def with_fewer_draws(fit):
    """So that the file is small."""
    state = fit.probo.state
    state = dataclasses.replace(state, draws=state.draws.at(np.arange(0, state.draws.n_draw, 16)))
    return dataclasses.replace(fit, probo=fit.probo.with_values(fit.probo.g, state))


def write_files():
    for name in cases.CODE:
        if not (path := cases.FILES / f"{name}.hvi").exists():
            hvi.save(path, cases.fitted(name))
    if not (path := cases.FILES / "effects.hvix").exists():
        hvi.julia.save_exchange(path, cases.fitted("effects").probo)
    if not (path := cases.FILES / "messages.hvi").exists():
        hvi.save(path, with_fewer_draws(cases.by_messages()))
    if not (path := cases.FILES / "through_time.hvi").exists():
        hvi.save(path, cases.through_time())
    if not (path := cases.FILES / "structure.hvi").exists():
        hvi.save(path, with_fewer_draws(cases.with_structure()))
    if not (path := cases.FILES / "messages.ckpt").exists():
        cases.by_messages(checkpoint=path, callback=stop_at(30))
    for name in cases.STORES.values():
        if not (cases.FILES / name).exists():
            cases.stored_sites().write(cases.FILES / name)
    for name, fit in cases.CHECKPOINTS.items():
        if not (path := cases.FILES / f"{name}.ckpt").exists():
            assert fit.run(checkpoint=path, callback=stop_at(fit.step)).info.steps == fit.step


def write_results(again):
    results = dict(np.load(cases.RESULTS)) if cases.RESULTS.exists() else {}
    whole = {
        f"uninterrupted {name}": lambda fit=fit: cases.of_long_fit(fit.run())
        for name, fit in cases.CHECKPOINTS.items()
    }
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
