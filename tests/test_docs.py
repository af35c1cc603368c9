import ast
import inspect
import re
from pathlib import Path

import pytest

import kvatlas
import kvatlas.cache
import kvatlas.index
import kvatlas.keys
from kvatlas.engines.adapter import ServerPages

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["python", "cache", "recovery", "engines"])
def test_a_pages_code_runs_as_written(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.S)
    code = "\n".join(blocks)
    assert "assert" in code
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / (path or page.name)).read_text("utf-8", "replace")
        headings = [
            line.lower().replace(" ", "-").lstrip("/") for line in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings, (path, anchor)


def source_paths(page):
    """Return the source files and folders that a page names in backticks, such as `api/chat.py`."""
    spans = re.findall(r"`([\w.][\w./-]*)`", page.read_text("utf-8"))
    is_source = re.compile(r"(src|tests|native|benchmarks|deploy|\.ci)/.*|.*/|.*/.*\.(py|cpp|hpp)")
    build_outputs = {".venv/", "build/", "dist/"}
    return {span for span in spans if is_source.fullmatch(span)} - build_outputs


def test_source_paths_exist():
    named = [(page.name, path) for page in PAGES for path in sorted(source_paths(page))]
    assert ("README.md", "gateway/auth.py") in named
    folders = [ROOT, ROOT / "src/kvatlas"]
    missing = [
        (page, path)
        for page, path in named
        if not any((folder / path).exists() for folder in folders)
    ]
    assert not missing


def test_the_examples_for_extending_fit_the_interfaces():
    text = (ROOT / "docs/extending.md").read_text("utf-8")
    example = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(block, example)

    pages = ServerPages("http://host:8000", {"/info": b'{"event_port": 5557, "page_size": 8}'})
    assert example["ADAPTER"].recognizes(pages)
    assert example["ADAPTER"].describe(pages).sources[0].endpoint == "tcp://host:5557"
    assert len(example["ROUTE"].parse_body(b'{"input": ["one", "two"]}').inputs) == 2


def calls_in_tables(page):
    """Return the calls that a page's tables show, such as `feed(worker, frames)`."""
    text = (ROOT / f"docs/{page}.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\|.*", text)
    spans = re.findall(r"`([^`]*)`", "\n".join(rows))
    return [span for span in spans if re.fullmatch(r"[\w.]+\(.*\)", span)]


def public_callables(name):
    """Return every public class, function and method that has this name."""
    packages = [kvatlas, kvatlas.cache, kvatlas.index, kvatlas.keys]
    exported = [getattr(package, export) for package in packages for export in package.__all__]
    owners = [*packages, *filter(inspect.isclass, exported)]
    members = [getattr(owner, name, None) for owner in owners]
    return [member for member in members if callable(member)]


def accepts(function, arguments):
    """Tell whether the function takes the arguments as a table writes them.

    A bare `name` must be the parameter at that position. `name=` must be a keyword, and
    `name=value` must also state the real default. Optional parameters may be left out.
    """
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    # `name=` is not Python, so it gets a placeholder for a value.
    call = ast.parse(re.sub(r"=(?=[,)])", "=...", f"call({arguments})"), mode="eval").body
    positional = [ast.unparse(argument) for argument in call.args]
    keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}

    real_positional = [
        name for name, parameter in parameters.items() if parameter.kind != parameter.KEYWORD_ONLY
    ]
    if positional != real_positional[: len(positional)]:
        return False
    for name, default in keywords.items():
        if name not in parameters or default not in (..., parameters[name].default):
            return False
    left_out = parameters.keys() - {*positional, *keywords}
    return all(parameters[name].default is not inspect.Parameter.empty for name in left_out)


@pytest.mark.parametrize("page", ["python", "cache", "recovery"])
def test_calls_in_tables_have_the_real_parameter_names_and_defaults(page):
    calls = calls_in_tables(page)
    assert calls
    wrong = {}
    for call in calls:
        name, arguments = re.fullmatch(r"(?:\w+\.)*(\w+)\((.*)\)", call).groups()
        functions = public_callables(name)
        if not any(accepts(function, arguments) for function in functions):
            wrong[call] = [str(inspect.signature(function)) for function in functions]
    assert not wrong
