"""Finding and replacing the text fields of a `multipart/form-data` body, without copying files."""

from email.message import Message
from email.parser import BytesHeaderParser

from kvatlas.api.request import BodyError

MAX_FIELDS = 256
_MAX_HEADER_BYTES = 8 << 10


def field_spans(body: bytes, content_type: str) -> dict[str, slice]:
    """Return where each field's value is in a form, or raise BodyError. The last of a name wins."""
    header = Message()
    header["content-type"] = content_type
    boundary = header.get_boundary()
    if header.get_content_type() != "multipart/form-data" or not boundary:
        raise BodyError("this route takes multipart/form-data, with a boundary in its content-type")
    delimiter = b"--" + boundary.encode("utf-8", "surrogateescape")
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
        headers = BytesHeaderParser().parsebytes(body[headers_start:headers_end].lstrip())
        name = headers.get_param("name", header="content-disposition")
        spans[str(name)] = slice(headers_end + 4, value_end)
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
