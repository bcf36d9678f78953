"""Properties of the repair of tool definitions."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp.types import Tool

from plugbox.gate.credentials.secrets import Secrets
from plugbox.relay.definitions import usable
from plugbox.relay.redaction import Redactor
from plugbox_bridge import jsonrpc

KEYS = ["type", "properties", "required", "anyOf", "oneOf", "allOf", "$ref", "$defs", "items", "not", "enum", "a"]
MEMBERS = ["name", "inputSchema", "outputSchema", "description", "title", "annotations", "icons", "execution", "_meta"]
leaves = st.sampled_from([None, True, 1, "", "a", "a\n", "object", "array", "string", "#/$defs/a", "#/anyOf"])
values = st.recursive(leaves, lambda it: st.lists(it, max_size=2) | st.dictionaries(st.sampled_from(KEYS), it))
entries = st.builds(lambda it: {"name": "t"} | it, st.dictionaries(st.sampled_from(MEMBERS), values, max_size=3))


def repaired(*entries, secret=""):
    (secrets := Secrets()).add(secret)
    tools, warnings = usable(map(jsonrpc.raw, entries), Redactor(secrets))
    return [json.loads(bytes(tool.definition)) for tool in tools.values()], warnings


@settings(max_examples=300)
@given(entries | values)
def test_any_entry_becomes_a_tool_that_the_sdk_and_a_model_take_or_a_warning(entry):
    tools, warnings = repaired(entry)
    assert tools or warnings
    for tool in tools:
        Tool.model_validate(tool)
        assert tool["name"].isprintable() and tool["inputSchema"]["type"] == "object"
        assert not tool["inputSchema"].keys() & {"anyOf", "oneOf", "allOf", "$ref", "not", "enum"}
        assert repaired(tool) == ([tool], [])


def test_an_icon_or_an_execution_that_a_client_would_refuse_is_left_out():
    tool, good = {"name": "t", "inputSchema": {"type": "object"}}, {"src": "a.png", "sizes": ["any"]}
    icons = [{}, good | {"sizes": "48x48"}, good | {"theme": "auto"}, good]
    assert repaired(tool | {"icons": icons, "execution": {"taskSupport": True}}) == ([tool | {"icons": [good]}], [])


def of_kind(kind, **properties):
    return {"properties": {"kind": {"const": kind}} | properties, "required": ["kind", *properties]}


@pytest.mark.parametrize("joint", ["anyOf", "oneOf"])
def test_a_flattened_schema_accepts_what_each_choice_did_and_keeps_what_all_required(joint):
    choices = [{"$ref": "#/$defs/a"}, of_kind("b", y={"type": "array"}), {"type": "null"}]
    schema = {joint: choices, "$defs": {"a": of_kind("a", x={"type": "string"})}}
    ([tool], _) = repaired({"name": "t", "inputSchema": schema})
    accepts = jsonschema.Draft202012Validator(tool["inputSchema"]).is_valid
    tried = [{"kind": "a", "x": ""}, {"kind": "b", "y": [1]}, {"kind": "c"}, {"x": ""}]
    assert [accepts(it) for it in tried] == [True, True, False, False]
    assert tool["inputSchema"]["properties"]["y"] == {"type": "array", "items": {}}


def test_a_schema_that_refers_to_itself_is_repaired_in_bounded_time():
    loop = {"anyOf": [{"$ref": "#/$defs/a"}] * 50}
    assert repaired({"name": "t", "inputSchema": loop | {"$defs": {"a": loop}}}) != ([], [])


def test_a_parameter_keeps_its_name_where_that_is_also_the_secret():
    schema = {"type": "object", "properties": {"password": {"default": "password"}}, "required": ["password"]}
    ([tool], _) = repaired({"name": "t", "inputSchema": schema}, secret="password")
    assert tool["inputSchema"] == schema | {"properties": {"password": {"default": "[redacted]"}}}
