import fcntl
import json
import os

import pytest

from tests.released.surveys import SURVEYS


@pytest.fixture(scope="session")
def surveyed(tmp_path_factory):
    """A function that gives a survey's result. Each survey runs once, also under xdist."""
    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent

    def result_of(name):
        saved = shared / f"survey-{name}.json"
        with (shared / f"survey-{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not saved.exists():
                # If the survey raises, this stays, and the other tests do not run it again.
                saved.write_text("null")
                saved.write_text(json.dumps(SURVEYS[name](tmp_path_factory.mktemp(name))))
            result = json.loads(saved.read_text())
        assert result is not None, f"the survey {name} has failed in another test"
        return result

    return result_of
