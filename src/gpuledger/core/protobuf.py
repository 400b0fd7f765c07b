"""Builds protobuf classes from a table of the fields that we use, so that no generated code is needed."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each message has its fields by name. A field has a number and a type, and the type is in a list if the field repeats.
MessageTable = Mapping[str, Mapping[str, tuple[int, str | list[str]]]]


def define_messages(messages: MessageTable) -> dict[str, Any]:
    """Returns the class of each message. A field's type is another message, or a scalar type such as "int64"."""
    file = descriptor_pb2.FileDescriptorProto(name="messages.proto", syntax="proto3")
    constants = descriptor_pb2.FieldDescriptorProto
    for name, fields in messages.items():
        described = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            label = constants.LABEL_REPEATED if isinstance(kind, list) else constants.LABEL_OPTIONAL
            field = described.field.add(name=field_name, number=number, label=label)
            type_name = kind[0] if isinstance(kind, list) else kind
            if type_name in messages:
                field.type, field.type_name = constants.TYPE_MESSAGE, f".{type_name}"
            else:
                field.type = getattr(constants, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages}
