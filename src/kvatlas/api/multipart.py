"""Finding and replacing the text fields of a `multipart/form-data` body, without copying files.

Headers are read with patterns that never backtrack. The `email` package would decode the extended
parameters that forms may not have (RFC 7578), and takes quadratic time on a long header.
"""

import itertools
import re

from kvatlas.api.request import BodyError

MAX_FIELDS = 256
_MAX_HEADER_BYTES = 8 << 10
_MAX_BOUNDARY_BYTES = 256
_MAX_PARAMETERS = 16

_DISPOSITION = re.compile(rb"\r\ncontent-disposition:([^\r]*+)", re.IGNORECASE)
_PARAMETER = re.compile(
    rb';\s*+(?P<name>[^\s;=]++)\s*+=\s*+(?:"(?P<quoted>(?:[^"\\]++|\\.)*+)"|(?P<plain>[^\s;"]*+))'
)


def field_spans(body: bytes, content_type: str) -> dict[str, slice]:
    """Return where each field's value is in a form, or raise BodyError. The last of a name wins."""
    delimiter = b"--" + _boundary(content_type)
    spans: dict[str, slice] = {}
    position = body.find(delimiter)
    for _ in range(MAX_FIELDS + 1):
        headers_start = position + len(delimiter)
        if position >= 0 and body.startswith(b"--", headers_start):
            return spans
        headers_end = body.find(b"\r\n\r\n", headers_start, headers_start + _MAX_HEADER_BYTES)
        value_end = body.find(b"\r\n" + delimiter, headers_end + 2)
        if min(position, headers_end, value_end) < 0:
            raise BodyError("the form is cut short, or has another boundary than its content-type")
        spans[_field_name(body[headers_start:headers_end])] = slice(headers_end + 4, value_end)
        position = value_end + 2
    raise BodyError(f"the form may have at most {MAX_FIELDS} fields")


def model_of(body: bytes, content_type: str) -> str | None:
    """Return a form's `model` field, or raise BodyError if the form is malformed."""
    span = field_spans(body, content_type).get("model")
    return None if span is None else body[span][:1024].decode(errors="replace")


def with_model(body: bytes, content_type: str, model: str) -> bytes:
    """Replace the `model` field of a form that has one."""
    span = field_spans(body, content_type)["model"]
    return b"".join([memoryview(body)[: span.start], model.encode(), memoryview(body)[span.stop :]])


def _boundary(content_type: str) -> bytes:
    header = content_type[:_MAX_HEADER_BYTES].encode("ascii", "replace")
    is_form = header.partition(b";")[0].strip().lower() == b"multipart/form-data"
    boundary = _parameter(header, b"boundary")
    if not is_form or not boundary:
        raise BodyError("this route takes multipart/form-data, with a boundary in its content-type")
    if len(boundary) > _MAX_BOUNDARY_BYTES:
        raise BodyError(f"the form's boundary may have at most {_MAX_BOUNDARY_BYTES} characters")
    return boundary


def _field_name(headers: bytes) -> str:
    disposition = _DISPOSITION.search(headers)
    name = None if disposition is None else _parameter(disposition[1], b"name")
    if name is None:
        raise BodyError("each field of the form needs a content-disposition header with a name")
    return name.decode(errors="replace")


def _parameter(header: bytes, name: bytes) -> bytes | None:
    """Return the value of one of a header's first parameters, without its quotes."""
    for found in itertools.islice(_PARAMETER.finditer(header), _MAX_PARAMETERS):
        if found["name"].lower() == name:
            return found["plain"] if found["quoted"] is None else found["quoted"]
    return None
