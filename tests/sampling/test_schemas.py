"""Schemas as pydantic and zod write them: each is enforced, or its keyword is named."""

import datetime
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from specrouter import RequestError
from specrouter.intake.checks import check_request
from specrouter.intake.grammars import Shape
from tests import tiny
from tests.chat.published import allows, stand_in

POOL = stand_in(tiny.tokenizer())
UUID4 = "123e4567-e89b-42d3-a456-426614174000"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)[a-z0-9.]+@[a-z]+\.[a-z]{2,}$"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def text(**keywords):
    return {"type": "string", **keywords}


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}}


def request_for(schema, strict=False):
    return check_request(POOL, "a", shapes=[Shape("format", "json", schema, strict)])


@pytest.mark.parametrize(
    ("schema", "fitting", "unfit"),
    [
        (of(bytes), "any text", 1),
        (of(pathlib.Path), "a/b", 1),
        (of(pydantic.SecretStr), "x", 1),
        (of(pydantic.UUID4), UUID4, UUID4.replace("-42", "-12")),
        (of(pydantic.Base64Bytes), "YQ==", "YQ="),
        (of(pydantic.HttpUrl), "https://a.test/b", "no address"),
        (of(pydantic.IPvAnyAddress), "::1", "1.2.3"),
        (of(ipaddress.IPv4Address), "10.0.0.1", "::1"),
        (of(datetime.timedelta), "PT1S", "soon"),
        (text(pattern=r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"), "-1.50", "-."),
        (of(tuple[int, str]), [1, "a"], [1, 2]),
        (of(set[Literal["a", "b", "c"]]), ["c", "a"], ["a", "a"]),
        (of(dict[Literal["a", "b"], int]), {"b": 1}, {"c": 1}),
        (of(dict[uuid.UUID, int]), {UUID4: 1}, {"a": 1}),
        (of(dict[Annotated[str, pydantic.Field(max_length=2)], int]), {"ab": 1}, {"abc": 1}),
        (of(Pet), {"kind": "dog", "friend": {"kind": "cat"}}, {}),
        (record(text()), {"any": 1}, {"any": "a"}),
        (record(text(pattern="^x-")), {"x-a": 1}, {"a": 1}),
        (text(format="email", pattern=ZOD_EMAIL), "a.b@c.de", "a..b@c.de"),
        (text(pattern=r"^(?=.*\d)(?=.*[A-Z])\w{3,}$"), "a1B", "a1b"),
        (text(format="starts_with", pattern="^a.*"), "ab", "ba"),
        ({"oneOf": [text(), {"type": "integer"}, {"const": None}]}, 1, 1.5),
        ({"anyOf": [{"not": {}}, text()]}, "a", 1),
        ({"type": "integer", "format": "int32", "maximum": 9007199254740991}, 7, 0.5),
        (
            {"properties": {"not": text(), "title": {"const": {"format": "x"}}}},
            {"title": {"format": "x"}},
            {"not": 1},
        ),
    ],
    ids=range(25),
)
def test_these_are_enforced_even_when_strict(schema, fitting, unfit):
    before, request = json.dumps(schema), request_for(schema, strict=True)
    assert allows(POOL, request, json.dumps(fitting))
    assert not allows(POOL, request, json.dumps(unfit))
    assert (request.warnings, json.dumps(schema)) == ((), before)


@pytest.mark.parametrize(
    ("schema", "keyword", "fitting", "unfit"),
    [
        (of(set[int]), "uniqueItems", [1, 2], ["a"]),
        (text(format="colour"), "format", "red", 1),
        (text(pattern=r"^(?!admin)[a-z]+$"), "pattern", "guest", "Guest"),
        (text(pattern=r"^(?=a)ab|cd$"), "pattern", "xcd", "ef"),
        (text(pattern=r"^(a)\1$", maxLength=2), "pattern", "aa", "aaa"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf", 1.5, "a"),
        (text(**{"not": {"const": "a"}}), "not", "b", 1),
        (record(text(format="date")), "propertyNames", {"2020-01-01": 1}, {"a": "b"}),
        (
            {"type": "object", "properties": {"a": {}}, "minProperties": 2},
            "minProperties",
            {"a": 1, "b": 2},
            1,
        ),
        ({"type": "number", "maximum": 1.7976931348623157e308}, "maximum", 1, "a"),
    ],
    ids=range(10),
)
def test_of_these_the_rest_is_enforced_and_the_keyword_is_named(schema, keyword, fitting, unfit):
    whole = {"type": "object", "properties": {"v": schema}}
    request = request_for(whole)
    assert allows(POOL, request, json.dumps({"v": fitting}))
    assert not allows(POOL, request, json.dumps({"v": unfit}))
    [warning] = request.warnings
    assert warning.startswith(f"format: {keyword} at #/properties/v is not enforced: ")
    with pytest.raises(RequestError, match=f"{keyword} at #/properties/v cannot be enforced"):
        request_for(whole, strict=True)
