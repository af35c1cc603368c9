import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvatlas.api.multipart import model_of, with_model
from kvatlas.api.request import BodyError

FORM = "multipart/form-data; boundary=x"
HEADER_PIECES = [*";=\"\\ *0'%é\udcff", "name", "boundary", "x", "idna", "\r\n", "utf-8"]
header_tails = st.lists(st.sampled_from(HEADER_PIECES)).map("".join)


def form(parameters):
    header = b"Content-Disposition: form-data" + parameters.encode("utf-8", "surrogateescape")
    return b"--x\r\nContent-Type: text/plain\r\n" + header + b"\r\n\r\nm\r\n--x--\r\n"


@pytest.mark.parametrize("content_type", [FORM, 'Multipart/Form-Data; charset=a; Boundary="x"'])
@pytest.mark.parametrize(
    "parameters",
    [
        '; name="model"',
        ";NAME = model ",
        r'; filename="a\"; name=b"; name="model"',
        "; name=model; filename*=utf-8''%C3%A9",
    ],
)
def test_the_model_is_found_however_the_headers_are_written(content_type, parameters):
    body = form(parameters)
    assert model_of(body, content_type) == "m"
    assert with_model(body, content_type, "other") == body.replace(b"\nm\r", b"\nother\r")


@pytest.mark.parametrize(
    ("content_type", "parameters", "says"),
    [
        (FORM, "; name*0=a; name*=b", "with a name"),
        (FORM, '; filename="name=model"', "with a name"),
        (FORM, ";" * 8000, "with a name"),
        (FORM, "; a=b" * 1600 + "; name=model", "with a name"),
        ("multipart/form-data; boundary*=idna''x", "; name=model", "with a boundary"),
        (FORM + "x" * 256, "; name=model", "at most 256 characters"),
    ],
    ids=range(6),
)
def test_a_malformed_header_is_named(content_type, parameters, says):
    with pytest.raises(BodyError, match=says):
        model_of(form(parameters), content_type)


@given(header_tails, header_tails)
def test_no_header_raises_anything_else(content_type_tail, parameters):
    for content_type in FORM, "multipart/form-data;" + content_type_tail:
        with contextlib.suppress(BodyError):
            assert model_of(form(";" + parameters), content_type) is None
