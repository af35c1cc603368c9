import logging

from kvatlas.warn_once import WarnOnce

LOG = logging.getLogger("kvatlas.test")


def test_each_problem_is_logged_once_until_it_is_over(caplog):
    warning = WarnOnce(LOG)
    for problem in "abab":
        warning.warn(problem)
    assert (caplog.messages, warning.problem) == (["a", "b"], "b")
    warning.reset()
    assert warning.problem is None
    warning.warn("a")
    assert caplog.messages == ["a", "b", "a"]


def test_percent_signs_are_logged_as_they_are(caplog):
    WarnOnce(LOG, "cannot read %s, at 100%").warn("a%20b %s")
    assert caplog.messages == ["cannot read a%20b %s, at 100%"]


def test_only_so_many_problems_are_remembered(caplog):
    warning = WarnOnce(LOG)
    for number in [*range(1000), 0]:
        warning.warn(str(number))
    assert caplog.messages.count("0") == 2
