"""A user's JSON schema: its limits, and whether a text keeps it. No reference is ever fetched."""

import json
from collections.abc import Iterator
from typing import Any

from tensorbit.errors import SchemaError

Schema = dict[str, Any]

MAX_BYTES = 65_536  # as compact JSON
MAX_DEPTH = 64  # of objects and arrays
REFERENCES = "$ref", "$dynamicRef", "$recursiveRef"


def checked_schema(schema: object, name: str = "The schema") -> Schema:
    """Return `schema` if it is valid, refers only to itself, and keeps the limits. An error calls it `name`."""
    from jsonschema import exceptions, validators

    if not isinstance(schema, dict):
        raise SchemaError(f'{name} must be a JSON object, such as {{"type": "object"}}.')
    objects = list(_objects(schema, name))
    try:
        length = len(json.dumps(schema, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError) as error:
        raise SchemaError(f"{name} holds a value that JSON cannot: {error}.") from error
    if length > MAX_BYTES:
        raise SchemaError(f"{name} has {length:,} bytes, and the limit is {MAX_BYTES:,}.")
    if not isinstance(schema.get("$schema", ""), str):
        raise SchemaError(f"{name} is not valid: its $schema must be a string.")
    try:
        validators.validator_for(schema, validators.Draft202012Validator).check_schema(schema, format_checker=None)
    except exceptions.SchemaError as error:
        raise SchemaError(f"{name} is not valid at {error.json_path:.100}: {error.message:.200}.") from error
    for reference in (fields.get(key) for fields in objects for key in REFERENCES):
        if isinstance(reference, str):
            _require_local(reference, schema, name)
    return schema


def subschemas(schema: Schema) -> Iterator[Schema]:
    """Yield a checked schema, and every schema in it. A property's name is not taken for a keyword."""
    from referencing.jsonschema import DRAFT4, DRAFT202012

    yield schema
    dialect = DRAFT4 if isinstance(schema.get("items"), list) else DRAFT202012
    for part in dialect.subresources_of(schema):
        if isinstance(part, dict):
            yield from subschemas(part)


def _require_local(reference: str, schema: Schema, name: str) -> None:
    from referencing import Registry, exceptions
    from referencing.jsonschema import DRAFT202012

    if not reference.startswith("#"):
        raise SchemaError(f"{name} has a $ref to {reference!r:.100}, which is never fetched. Put it under $defs.")
    try:
        Registry().resolver_with_root(DRAFT202012.create_resource(schema)).lookup(reference)
    except (exceptions.Unresolvable, ValueError, TypeError) as error:
        raise SchemaError(f"{name} has a $ref to {reference!r:.100}, which it does not hold.") from error


def _objects(value: object, name: str, depth: int = 1) -> Iterator[Schema]:
    """Yield every object in a JSON value."""
    if not isinstance(value, dict | list):
        return
    if depth > MAX_DEPTH:
        raise SchemaError(f"{name} is nested more than {MAX_DEPTH} deep, which is the limit.")
    if isinstance(value, dict):
        yield value
    for child in value.values() if isinstance(value, dict) else value:
        yield from _objects(child, name, depth + 1)


def is_valid(text: str, schema: Schema) -> bool:
    """Return whether a text is JSON that keeps a checked schema."""
    from jsonschema import validators
    from pydantic_core import from_json
    from referencing import Registry

    validator = validators.validator_for(schema, validators.Draft202012Validator)(schema, registry=Registry())
    try:
        return bool(validator.is_valid(from_json(text, allow_inf_nan=False)))
    except (ValueError, RecursionError):
        return False
