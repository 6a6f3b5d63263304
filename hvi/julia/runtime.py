"""Starting Julia inside this process, and calling it safely.

Julia must be entered from one thread only. A call from another one hangs as soon as Julia
collects garbage, and so can freeing a Julia object there. Results are therefore copied out,
and errors keep text only.
"""

import functools
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

JuliaValue: TypeAlias = Any  # an object of juliacall, which need not be installed
_HERE = Path(__file__).parent
_MOST_CHARACTERS = 2000
_INSTALL = (
    'Install it from a clone of hvi with `pip install ".[julia]"`. At its first start it '
    "downloads Julia and the Julia packages that hvi needs."
)
_OPENSSL = (
    "Python has loaded an older OpenSSL than Julia needs, and a process holds only one. Start "
    "Python with LD_PRELOAD naming Julia's own libcrypto.so.3 and libssl.so.3, or begin the "
    'program with `import juliacall; juliacall.Main.seval("import OpenSSL_jll")`, before hvi, '
    "jax, ssl or hashlib are imported."
)
_EXPLAIN = """
(cause, trace) -> begin
    message = sprint(showerror, cause; context=:limit => true)
    frames = trace === nothing ? [] : filter(frame -> !frame.from_c, stacktrace(trace))
    lines = ("$(frame.func) at $(frame.file):$(frame.line)" for frame in frames)
    string(nameof(typeof(cause))), message, join(lines, "\\n")
end
"""


class JuliaError(RuntimeError):
    """An error that Julia raised, with Julia's own message.

    Attributes:
        kind: The name of the Julia exception's type, such as "DomainError".
        stacktrace: Julia's stack, innermost call first.
    """

    def __init__(self, message: str, kind: str = "", stacktrace: str = "") -> None:
        super().__init__(message)
        self.kind, self.stacktrace = kind, stacktrace


@functools.cache
def _juliacall() -> ModuleType:
    try:
        import juliacall
    except ImportError as error:
        raise ImportError(f"Running Julia from hvi needs juliacall. {_INSTALL}") from error
    except Exception as error:
        hint = f" If it mentions OPENSSL: {_OPENSSL}" if sys.platform == "linux" else ""
        raise RuntimeError(f"Julia did not start ({error}). See its own message.{hint}") from error
    # The Julia package is inside an installed hvi, and beside it in a clone.
    installed = _HERE / "HVIBridge"
    folder = installed if installed.is_dir() else _HERE.parents[1] / "julia"
    # Last in the load path, it changes nothing else in the user's environment.
    juliacall.Base.push_b(juliacall.Base.LOAD_PATH, str(folder))
    return juliacall


def require_main_thread() -> None:
    """Raise unless this is the thread that Julia may be called from."""
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError(
            "Julia can be called only from Python's main thread; on another it would hang. "
            "Call hvi from the main thread, and use processes to work in parallel."
        )


def _translated(error: JuliaValue) -> JuliaError:
    kind, message, stack = map(str, definition(_EXPLAIN)(error.exception, error.backtrace))
    if len(message) > _MOST_CHARACTERS:
        message = message[:_MOST_CHARACTERS] + " ..."
    if "OPENSSL_" in message:
        message += f"\n{_OPENSSL}"
    elif "not found in current path" in message:
        message += (
            "\nhvi's juliapkg.json lists the packages that it needs. If PYTHON_JULIACALL_PROJECT "
            "names an environment of your own, add them to it."
        )
    top = "".join(f"\n  {line}" for line in stack.splitlines()[:5])
    return JuliaError(f"Julia raised {kind}: {message.removeprefix(kind + ': ')}{top}", kind, stack)


def call(function: JuliaValue, *args: object, **kwargs: object) -> JuliaValue:
    """Call a Julia function, and raise its errors as `JuliaError`."""
    require_main_thread()
    try:
        return function(*args, **kwargs)
    except _juliacall().JuliaError as error:
        translated = _translated(error)
    raise translated  # outside the handler, so that it holds no Julia object


def evaluate(code: str) -> JuliaValue:
    """Run Julia code in `Main`. The first call starts Julia.

    Args:
        code: One or more expressions.

    Returns:
        The last one's value, as juliacall gives it.
    """
    require_main_thread()
    return call(_juliacall().Main.seval, code)


@functools.cache
def definition(code: str) -> JuliaValue:
    """The value of Julia code, which is run once. The value is never freed."""
    return evaluate(code)


def bridge(*packages: str) -> JuliaValue:
    """The module HVIBridge, with the extensions that `packages` switch on."""
    require_main_thread()
    return definition(f"import {', '.join(('HVIBridge', *packages))}; HVIBridge")
