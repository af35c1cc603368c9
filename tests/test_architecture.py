"""These tests check the source's syntax trees for knowledge that has left its one home.

Each check is a function of the modules, so that a test can also show it a module that breaks it.
"""

import ast
import functools
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

from kvatlas.api import ROUTES
from kvatlas.engines import ENGINES

SOURCE = Path(__file__).parents[1] / "src" / "kvatlas"

INFERENCE_PATHS = [path for path, route in ROUTES.items() if route.kind != "utility"]
"""Utility paths such as `/tokenize` are left out, since kvatlas calls and serves them itself."""
MAY_KNOW_ENGINES_AND_ROUTES = ("engines", "api", "events", "keys")
ENGINE_NAMES = {name for one in ENGINES.values() for name in (one.name, one.owned_by) if name}
ENGINE_MODULES = {
    f"kvatlas.{package}.{name}" for package in ("engines", "engines.prompts") for name in ENGINES
}
ALLOWED_WORDS = {
    # These are the names of two routing policies.
    "kvatlas.routing.policies": {"kvatlas", "trtllm"},
    # The program, its package and its logger have the same name as its own engine.
    "kvatlas.cli": {"kvatlas"},
    "kvatlas.cli.common": {"kvatlas"},
    "kvatlas.cli.doctor": {"kvatlas"},
    "kvatlas.cli.local_workers": {"kvatlas"},
    "kvatlas.cli.log": {"kvatlas"},
    "kvatlas.gateway.processes.front_process": {"kvatlas"},
    "kvatlas.gateway.processes.supervisor": {"kvatlas"},
}
# A path may follow an interpolated base URL, and a route's path may end at its `{id}`.
ROUTE_PATH = re.compile(
    "|".join(rf"{re.escape(path.partition('/{')[0])}(/\S*)?" for path in INFERENCE_PATHS)
)

WORKER_INDEX_PARTS = {"_applier", "_streams", "_streams_by_rank", "main_stream"}
COMMON_PART_NAMES = {"blocks", "layout"}
"""Other classes have such attributes too, so these count only on something named for a worker."""
ALLOWED_PARTS = {
    # These modules fetch the batches and dumps that a recovering stream asks for.
    "kvatlas.feeds.peers": {"main_stream"},
    "kvatlas.feeds.subscription": {"main_stream"},
    "kvatlas.feeds.recovery": {"main_stream"},
}


@functools.cache
def source_modules():
    """Return the syntax tree of each module, by the module's name."""
    modules = {}
    for path in SOURCE.rglob("*.py"):
        parts = path.relative_to(SOURCE.parent).with_suffix("").parts
        modules[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_text())
    return modules


def nodes_outside(packages, modules):
    """Yield each node of the modules that are in none of these packages, with its module's name."""
    for name, tree in modules.items():
        if name.removeprefix("kvatlas.").partition(".")[0] not in packages:
            for node in ast.walk(tree):
                yield name, node


def imported_by(node, modules):
    """Return the modules that a statement imports, or none if it is no import."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    assert node.level == 0, "imports must be absolute"
    members = [f"{node.module}.{alias.name}" for alias in node.names]
    return [member if member in modules else node.module for member in members]


def spelled_names_and_paths(modules):
    found = []
    for name, node in nodes_outside(MAY_KNOW_ENGINES_AND_ROUTES, modules):
        if not isinstance(node, ast.Constant) or not isinstance(node.value, str | bytes):
            continue
        text = node.value if isinstance(node.value, str) else node.value.decode("latin-1")
        is_engine_name = text in ENGINE_NAMES and text not in ALLOWED_WORDS.get(name, ())
        if is_engine_name or ROUTE_PATH.fullmatch(text):
            found.append(f"{name}:{node.lineno} spells {text!r}")
    return found


def compared_names_and_paths(modules):
    """Find comparisons that need no literal, such as `engine.name == DEFAULT_ENGINE.name`."""
    identity = re.compile(r"(engine\.(name|owned_by)|route\.path)$", re.IGNORECASE)
    found = []
    for name, node in nodes_outside(MAY_KNOW_ENGINES_AND_ROUTES, modules):
        operands = []
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
        elif isinstance(node, ast.Match):
            operands = [node.subject]
        elif isinstance(node, ast.Attribute) and node.attr in ("startswith", "endswith"):
            operands = [node.value]
        if any(identity.search(ast.unparse(operand)) for operand in operands):
            found.append(f"{name}:{node.lineno} compares {ast.unparse(operands[0])}")
    return found


def imports_of_one_engine(modules):
    return [
        f"{name}:{node.lineno} imports {imported}"
        for name, node in nodes_outside(MAY_KNOW_ENGINES_AND_ROUTES, modules)
        for imported in imported_by(node, modules)
        if imported in ENGINE_MODULES
    ]


def import_cycle(modules):
    """Return the modules of one cycle. Imports in functions and for type checking count too."""
    graph = defaultdict(set)
    for name, node in nodes_outside((), modules):
        graph[name].update(set(imported_by(node, modules)) - {name})
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [" is imported by ".join(error.args[1])]
    return []


def classes_defined_twice(modules):
    homes = defaultdict(list)
    for name, node in nodes_outside((), modules):
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            homes[node.name].append(name)
    return [f"{name} is in {', '.join(places)}" for name, places in homes.items() if places[1:]]


def reaches_into_worker_index(modules):
    worker = re.compile(r"(worker|worker_index|worker\(.*\))$")
    found = []
    for name, node in nodes_outside(("index",), modules):
        if not isinstance(node, ast.Attribute) or node.attr in ALLOWED_PARTS.get(name, ()):
            continue
        if node.attr not in WORKER_INDEX_PARTS | COMMON_PART_NAMES:
            continue
        owner = ast.unparse(node.value)
        if owner != "self" and (node.attr in WORKER_INDEX_PARTS or worker.search(owner)):
            found.append(f"{name}:{node.lineno} reads {owner}.{node.attr}")
    return found


REMEDIES = {
    spelled_names_and_paths: "ask the EngineAdapter or the Route instead",
    compared_names_and_paths: "give EngineAdapter or Route a field for the difference",
    imports_of_one_engine: "take the adapter from kvatlas.engines.ENGINES",
    import_cycle: "move what both modules need into a third",
    classes_defined_twice: "give each class name one meaning",
    reaches_into_worker_index: "give WorkerIndex a method for this",
}


@pytest.mark.parametrize("check", REMEDIES)
def test_the_source_passes(check):
    assert check(source_modules()) == [], REMEDIES[check]


@pytest.mark.parametrize(
    ("check", "code"),
    [
        (spelled_names_and_paths, 'is_odd = name in ("sglang", "other")'),
        (spelled_names_and_paths, 'owner = b"tensorrt_llm"'),
        (spelled_names_and_paths, 'url = f"{base}/v1/chat/completions"'),
        (spelled_names_and_paths, 'url = f"{base}/v1/responses/{id}"'),
        (compared_names_and_paths, "is_odd = worker.engine.name != name"),
        (compared_names_and_paths, "is_chat = request.path == chat.ROUTE.path"),
        (compared_names_and_paths, 'route.path.endswith("completions")'),
        (imports_of_one_engine, "from kvatlas.engines import sglang"),
        (imports_of_one_engine, "from kvatlas.engines.prompts.vllm import PROMPT_RULES"),
        (imports_of_one_engine, "import kvatlas.engines.trtllm"),
        (import_cycle, "if TYPE_CHECKING:\n from kvatlas.gateway.pipeline import Pipeline"),
        (import_cycle, "def late():\n from kvatlas.gateway import pipeline"),
        (classes_defined_twice, "class Router: ..."),
        (reaches_into_worker_index, "subscription.worker.layout.problem"),
        (reaches_into_worker_index, "index.worker(name).blocks"),
        (reaches_into_worker_index, "one._applier"),
        (reaches_into_worker_index, "one.main_stream"),
    ],
)
def test_a_check_finds_the_module_that_breaks_it(check, code):
    broken = "kvatlas.gateway.errors"
    others = [
        "kvatlas.gateway.pipeline",
        "kvatlas.gateway.routed_context",
        "kvatlas.routing.router",
    ]
    modules = dict.fromkeys(source_modules(), ast.parse(""))
    modules |= {name: source_modules()[name] for name in others}
    assert check(modules) == []
    [finding] = check(modules | {broken: ast.parse(code)})
    assert broken in finding


def test_the_guarded_parts_of_worker_index_exist():
    tree = source_modules()["kvatlas.index.worker_index"]
    attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert attributes >= WORKER_INDEX_PARTS | COMMON_PART_NAMES
