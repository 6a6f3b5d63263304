"""Execute the tutorial notebooks, each in a fresh kernel and a temporary folder."""

import argparse
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

HERE = Path(__file__).resolve().parent
JULIA_FILES = Path("tests/julia_bridge/fixtures")  # notebook 9 reads these
CELL_SECONDS = 600
# Python prints a warning as "file:line: Category: text", and then the line of source.
WARNING = re.compile(r"^.+?:\d+: (\w*Warning: .*\n)(?:  .*\n)?", re.MULTILINE)


def choose(names: list[str]) -> list[Path]:
    """The notebooks whose file names start with the given ones, or all."""
    known = sorted(HERE.glob("*.ipynb"))
    chosen = []
    for name in names:
        found = [path for path in known if path.name.startswith(Path(name).name)]
        if not found:
            sys.exit(f"No notebook starts with {name!r}. Choose from {[p.stem for p in known]}.")
        chosen += found
    return chosen or known


def execute(notebook: nbformat.NotebookNode) -> None:
    """Run all cells with this Python, without progress bars and with small figures."""
    environment = os.environ | {"TQDM_DISABLE": "1"}
    environment.pop("MPLBACKEND", None)  # any other backend would show no plots
    for name in ("HVI_UNSODA", "HVI_CAMELS_GB", "HVI_FLUXNET"):
        if environment.get(name):
            environment[name] = str(Path(environment[name]).resolve())
    with tempfile.TemporaryDirectory() as root:
        shutil.copytree(HERE.parent / JULIA_FILES, root / JULIA_FILES)
        folder = Path(root, HERE.name)
        folder.mkdir()
        (folder / "matplotlibrc").write_text("figure.dpi: 80\n")
        # With no folders to search, "python3" is this interpreter and not an installed kernel.
        kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        if os.name == "posix":  # talk through files, and open no port
            kernel.transport, kernel.ip = "ipc", str(Path(root, "kernel"))
        client = NotebookClient(
            notebook, km=kernel, timeout=CELL_SECONDS, record_timing=False, coalesce_streams=True
        )
        client.execute(cwd=str(folder), env=environment, cleanup_kc=True)


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Remove what only describes this machine: the files named in warnings, and versions."""
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                output.text = WARNING.sub(r"\1", output.text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="starts of file names, such as 01; default: all")
    parser.add_argument("--write", action="store_true", help="store the outputs in the notebooks")
    parser.add_argument("--offline", action="store_true", help="skip what needs a download")
    args = parser.parse_args()
    failed = False
    for path in choose(args.names):
        notebook = nbformat.read(path, as_version=4)
        reads_unsoda = any("HVI_UNSODA" in cell.source for cell in notebook.cells)
        if args.offline and reads_unsoda and not os.environ.get("HVI_UNSODA"):
            print(f"{path.stem}: skipped, as HVI_UNSODA names no local copy of its data")
            continue
        start = time.perf_counter()
        try:
            execute(notebook)
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            print(f"{path.stem}: FAILED\n{error}", flush=True)
            failed = True
            continue
        print(f"{path.stem}: {time.perf_counter() - start:.0f} s", flush=True)
        if args.write:
            tidy(notebook)
            nbformat.write(notebook, path)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
