"""The messages of Envoy's ext_proc protocol and of gRPC's health check, as far as they are used.

Envoy's generated code would install packages named `envoy`, `google` and `opentelemetry`, which can
clash in an engine's environment. So the few messages are declared here, with the protocol's field
numbers, in a descriptor pool of their own. Maps and enums are declared by their wire format.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bool": _Field.TYPE_BOOL,
    "bytes": _Field.TYPE_BYTES,
    "enum": _Field.TYPE_INT32,
    "string": _Field.TYPE_STRING,
}
_PACKAGE = "kvatlas.picker"
_STRUCT = ".google.protobuf.Struct"

# Each field has its number and its type. A type in a list is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "ProcessingRequest": {
        "request_headers": (2, "HttpHeaders"),
        "response_headers": (3, "HttpHeaders"),
        "request_body": (4, "BodyPiece"),
        "response_body": (5, "BodyPiece"),
        "request_trailers": (6, "Empty"),
        "response_trailers": (7, "Empty"),
        "metadata_context": (8, "Metadata"),
        "observability_mode": (10, "bool"),
        "protocol_config": (11, "ProtocolConfiguration"),
    },
    "ProcessingResponse": {
        "request_headers": (1, "PartResponse"),
        "response_headers": (2, "PartResponse"),
        "request_body": (3, "PartResponse"),
        "response_body": (4, "PartResponse"),
        "request_trailers": (5, "Empty"),
        "response_trailers": (6, "Empty"),
        "immediate_response": (7, "ImmediateResponse"),
        "dynamic_metadata": (8, _STRUCT),
    },
    "Empty": {},
    "HttpHeaders": {"headers": (1, "HeaderMap"), "end_of_stream": (3, "bool")},
    "HeaderMap": {"headers": (1, ["HeaderValue"])},
    "HeaderValue": {"key": (1, "string"), "value": (2, "bytes"), "raw_value": (3, "bytes")},
    "BodyPiece": {"body": (1, "bytes"), "end_of_stream": (2, "bool")},
    "Metadata": {"filter_metadata": (1, ["MetadataEntry"])},
    "MetadataEntry": {"key": (1, "string"), "value": (2, _STRUCT)},
    "ProtocolConfiguration": {"request_body_mode": (1, "enum"), "response_body_mode": (2, "enum")},
    "PartResponse": {"response": (1, "CommonResponse")},
    "CommonResponse": {
        "header_mutation": (2, "HeaderMutation"),
        "body_mutation": (3, "BodyMutation"),
    },
    "HeaderMutation": {
        "set_headers": (1, ["HeaderValueOption"]),
        "remove_headers": (2, ["string"]),
    },
    "HeaderValueOption": {"header": (1, "HeaderValue"), "append_action": (3, "enum")},
    "BodyMutation": {"streamed_response": (3, "BodyPiece")},
    "ImmediateResponse": {
        "status": (1, "HttpStatus"),
        "headers": (2, "HeaderMutation"),
        "body": (3, "bytes"),
    },
    "HttpStatus": {"code": (1, "enum")},
    "HealthCheckRequest": {"service": (1, "string")},
    "HealthCheckResponse": {"status": (1, "enum")},
}
_ONE_OF = {"ProcessingRequest": range(2, 8), "ProcessingResponse": range(1, 8)}
"""These messages have exactly one of the fields with these numbers, in a oneof named `kind`."""

NO_BODY = 0
FULL_DUPLEX_STREAMED = 4
OVERWRITE_IF_EXISTS_OR_ADD = 2
SERVING = 1
NOT_SERVING = 2


def _declare() -> descriptor_pool.DescriptorPool:
    structs = struct_pb2.DESCRIPTOR
    file = descriptor_pb2.FileDescriptorProto(
        name="picker.proto", package=_PACKAGE, syntax="proto3", dependency=[structs.name]
    )
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        if message_name in _ONE_OF:
            message.oneof_decl.add(name="kind")
        for name, (number, declared) in fields.items():
            is_repeated = isinstance(declared, list)
            kind = declared[0] if isinstance(declared, list) else declared
            label = _Field.LABEL_REPEATED if is_repeated else _Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            field.type = _SCALARS.get(kind, _Field.TYPE_MESSAGE)
            if kind not in _SCALARS:
                field.type_name = kind if kind == _STRUCT else f".{_PACKAGE}.{kind}"
            if number in _ONE_OF.get(message_name, ()):
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(structs.serialized_pb)
    pool.AddSerializedFile(file.SerializeToString())
    return pool


_POOL = _declare()


def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{_PACKAGE}.{name}"))


ProcessingRequest = _message_class("ProcessingRequest")
ProcessingResponse = _message_class("ProcessingResponse")
HealthCheckRequest = _message_class("HealthCheckRequest")
HealthCheckResponse = _message_class("HealthCheckResponse")
