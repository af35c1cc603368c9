"""List the HTTP routes in an engine's source, for tests/data/engine_routes.json.

python tests/live/record_routes.py FOLDER_OR_FILE...
"""

import ast
import json
import sys
from pathlib import Path

DECORATORS = ("get", "post", "put", "delete", "api_route", "websocket")


def paths_in(source):
    """Yield the path of each route that a module declares with a decorator."""
    for node in ast.walk(ast.parse(source)):
        for call in getattr(node, "decorator_list", ()):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", None) in DECORATORS:
                # A path that the environment can override has its default as the last constant.
                constants = [one for one in ast.walk(call.args[0]) if isinstance(one, ast.Constant)]
                if constants:
                    yield constants[-1].value


def main(roots):
    files = [file for root in roots for file in ([root] if root.is_file() else root.rglob("*.py"))]
    print(json.dumps(sorted({path for file in files for path in paths_in(file.read_text())})))


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
