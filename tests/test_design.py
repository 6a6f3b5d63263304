"""The rules of docs/architecture.md that import-linter cannot hold, read off the source."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

import pytest

import hvi

ROOT = Path(hvi.__file__).parent
SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(ROOT.rglob("*.py"))
}


def files_with(test, outside=()):
    return {
        name
        for name, tree in SOURCES.items()
        if not name.startswith(outside) and any(map(test, ast.walk(tree)))
    }


def imports(*modules):
    def test(node):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        return any(name.startswith(modules) for name in names)

    return test


def module_of(name):
    return ".".join(("hvi", *Path(name).with_suffix("").parts)).removesuffix(".__init__")


def imported_by(tree, modules):
    """hvi's modules that this one imports anywhere: also inside functions, or only for types."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules)
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this test"
            for alias in node.names if node.module in modules else ():
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def test_no_imports_go_in_a_circle():
    trees = {module_of(name): tree for name, tree in SOURCES.items()}
    graph = {module: set(imported_by(tree, trees)) for module, tree in trees.items()}
    assert "hvi._model.flax_networks" in graph["hvi._model.splitting"]  # inside a function
    graphlib.TopologicalSorter(graph).prepare()  # its error names the circle


def test_only_the_jax_package_reaches_into_jax():
    test = imports("jax.extend", "jax._src", "jax.interpreters")
    assert files_with(test) and not files_with(test, outside="_jax/")


def test_nothing_reads_a_program_as_text():
    def test(node):
        text = ast.unparse(node) if isinstance(node, ast.Call) else ""
        return re.search(r"\.(as_text|pretty_print)\(|^(str|repr)\(.*(jaxpr|program|lower)", text)

    assert not files_with(test)


def test_only_named_readers_know_of_gaussians_and_site_effects():
    keys = re.compile(r"(log_var|rho|slope)(_P|_M|_omega)?|coupling")
    modules = imports("hvi._guide.site_effects", "hvi._guide.families")

    def test(node):
        return modules(node) or (isinstance(node, ast.Constant) and keys.fullmatch(str(node.value)))

    readers = (
        "_guide/",
        "_population/",
        "_fit/messages/",
        "_checks/outliers.py",
        "_storage/",
        "julia/",
        "_problem/networks.py",
        "_problem/regression.py",
    )
    readers += "_predict/draws.py", "_predict/population.py", "_chains/population.py"
    readers += "_analysis/summary.py", "_analysis/evidence.py", "extend.py"
    assert files_with(test) and not files_with(test, outside=readers)


def test_nothing_asks_what_kind_of_model_or_likelihood_it_has():
    kinds = re.compile(r"\b(HostModel|PopulationModel|(Joint)?Likelihood|NORMAL|neg_logden\w+)\b")

    def test(node):
        asks = isinstance(node, ast.Compare) or (
            isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
        )
        return asks and kinds.search(ast.unparse(node))

    converters = "_model/", "_storage/catalogue.py", "julia/"
    assert files_with(test) and not files_with(test, outside=converters)


def test_few_arguments_are_untyped():
    annotations = [
        node.annotation
        for tree in SOURCES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.arg) and node.annotation
    ]
    assert sum(ast.unparse(a) == "Any" for a in annotations) < 0.05 * len(annotations)


def public_functions():
    examples = (getattr(hvi.examples, name) for name in hvi.examples.__all__)
    for module in (hvi, hvi.julia, *examples):
        for name in getattr(module, "__all__", ("model", "synthetic", "problem")):
            value = getattr(module, name)
            if inspect.isfunction(value):
                yield pytest.param(value, id=f"{module.__name__}.{name}")
            for method in vars(value) if inspect.isclass(value) else ():
                inherited = any(hasattr(base, method) for base in value.__bases__)
                own = not (method.startswith(("_", "tree_")) or inherited)
                if own and callable(function := getattr(value, method)):
                    yield pytest.param(function, id=f"{name}.{method}")


@pytest.mark.parametrize("function", list(public_functions()))
def test_a_public_function_documents_its_arguments_and_result(function):
    text, signature = inspect.getdoc(function), inspect.signature(function)
    arguments = [name for name in signature.parameters if name != "self"]
    assert text
    assert not [name for name in arguments if not re.search(rf"^    \**{name}: ", text, re.M)]
    if arguments and signature.return_annotation not in (None, "None"):
        assert "\nReturns:\n" in text
