"""The loop around the compiled steps: it cuts them into runs, and lets hooks act between those."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Sequence

import jax

from hvi._devices.threads import deferred_interrupt
from hvi._fit.trainer import Trainer
from hvi._guide.training import Hook

_SECONDS_PER_RUN = 0.2  # how long Ctrl-C and the progress bar may have to wait


def run(fit: Trainer, hooks: Sequence[Hook[Trainer]]) -> str:
    """Step until a hook gives a reason to stop. How runs are cut does not change the result."""
    with deferred_interrupt() as pressed, contextlib.ExitStack() as closing:
        for close in (fit.feed.close, *(hook.close for hook in hooks)):
            closing.callback(close)
        try:
            return _runs(fit, hooks, pressed)
        except KeyboardInterrupt:
            if any(a.is_deleted() for a in jax.tree.leaves(fit.state.carry)):
                raise
        except Exception:
            # Ctrl-C also reaches the programs that a host model runs, and makes them fail.
            if fit.prob.model.process.traceable or not pressed.is_set():
                raise
    return "interrupted"


def _runs(fit: Trainer, hooks: Sequence[Hook[Trainer]], pressed: threading.Event) -> str:
    def last_reason() -> str | None:
        return next(filter(None, (hook.reason(fit) for hook in reversed(hooks))), None)

    @contextlib.contextmanager
    def settled_on_failure(between_steps: bool) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # A second Ctrl-C can come at any point, even halfway through a step.
            for hook in hooks if between_steps and fit.step and not pressed.is_set() else ():
                hook.settle(fit, True)
            raise

    for hook in hooks:
        hook.start(fit)
    length, reason, hosts = 1, last_reason(), fit.hosts
    while reason is None:
        start, began = fit.step, time.perf_counter()
        block_end = (start // fit.feed.length + 1) * fit.feed.length
        stop = hosts.minimum(min(start + length, block_end, *(h.next_stop(fit) for h in hooks)))
        with settled_on_failure(not fit.prob.model.process.traceable):
            fit.advance(stop)
        ended = time.perf_counter()
        if math.isnan(fit.first_step_ended):
            fit.first_step_ended = ended
        pace = (fit.step - start) / max(ended - began, 1e-9)
        length = max(min(int(_SECONDS_PER_RUN * pace), 32 * length), 1)
        with hosts.together():
            for hook in hooks:
                with settled_on_failure(hook.watches):
                    hook.act(fit)
            reason = last_reason() or ("interrupted" if pressed.is_set() else None)
        reason = hosts.first(reason, ("callback", "interrupted"))
        with hosts.together():
            for hook in hooks:
                hook.settle(fit, reason is not None)
    return reason
