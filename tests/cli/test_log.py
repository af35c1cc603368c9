import subprocess
import sys

PROGRAM = """
import logging, sys
from kvatlas.cli.log import log_to_stderr
log_to_stderr("INFO")
for number in range(int(sys.argv[1])):
    logging.getLogger("kvatlas.test").info("line %d, é", number)
logging.getLogger("kvatlas.test").debug("hidden")
"""


def test_every_line_is_written_before_the_process_ends():
    done = subprocess.run([sys.executable, "-c", PROGRAM, "500"], capture_output=True, check=True)
    messages = [line.split(" ", 2)[2] for line in done.stderr.decode().splitlines()]
    assert messages == [f"INFO line {number}, é" for number in range(500)]


def test_a_log_that_nobody_reads_holds_nothing_up():
    command = [sys.executable, "-c", PROGRAM, "20000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()
