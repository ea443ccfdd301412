"""The JSON Schema of recipes as people type them, which is looser than their normal form."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from tpuctl.clock import span
from tpuctl.recipe.bench import parse_latency
from tpuctl.recipe.install import USED_BY
from tpuctl.recipe.models import Recipe
from tpuctl.recipe.server_args import normalise_args
from tpuctl.recipe.values import as_items, as_list, as_words, parse_dollars, parse_duration, parse_gigabytes

_DURATION = r"^\s*(\d+(\.\d+)?\s*[A-Za-z]+\s*)+$"


class _AsTyped(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        # An editor reads `version: 0.30` as a number.
        return {**super().str_schema(schema), "type": ["string", "number"]}

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        normal = super().function_before_schema(schema)
        convert = schema["function"]["function"]
        if convert is as_list:
            return _one_or_more(normal)
        if convert is as_items:
            return {"anyOf": [{"type": ["string", "number", "boolean"]}, {"type": "array"}]}
        if convert is parse_latency:
            return {"type": "string", "pattern": r"^\d+(\.\d+)?\s*m?s$"}
        if convert is as_words:
            return {"anyOf": [{"type": "string"}, normal]}
        if convert in (parse_dollars, parse_gigabytes):
            return {"type": ["number", "string"]}
        if convert is parse_duration:
            return {"type": "string", "pattern": _DURATION}
        return {"type": ["object", "array", "string", "null"]} if convert is normalise_args else normal


def json_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema(schema_generator=_AsTyped)
    sections = schema["$defs"]
    sections.pop("JsonValue", None)
    top = schema["properties"]
    tpu = sections["Tpu"]["properties"]
    top["serve"] = _one_or_more(top["serve"])
    tpu["zones"] = _one_or_more(tpu["zones"])
    tpu["zone"] = {**tpu["zones"], "description": "The same as `zones`."}
    for plain in (top["env"], tpu["labels"]):
        plain["additionalProperties"] = {"type": ["string", "number", "boolean", "null"]}
    top["env"].update(type=["object", "array"], items={"type": ["string", "object"]})
    for script in sections["Setup"]["properties"].values():
        script["anyOf"].append({"type": "array", "items": {"type": "string"}})
    for field in [*sections["Limits"]["properties"].values(), *sections["Service"]["properties"].values()]:
        if field.get("pattern") == _DURATION and isinstance(field["default"], int):
            field["default"] = span(field["default"])
    sections["Replicas"].update(type=["object", "integer", "string"], required=[])
    for name, methods in USED_BY.items():
        sections["Install"]["properties"][name]["description"] += f" For {', '.join(methods)}."
    sections["Upload"].update(type=["object", "string"], required=["from"])
    for short in ("Disk", "Secret"):
        sections[short].update(type=["object", "string"], required=["name"])
    sections["Tpu"]["anyOf"] = [{"required": sections["Tpu"].pop("required")}, {"required": ["existing"]}]
    del sections["Server"]["required"]  # the model may be in a pasted command line
    schema.update(required=["tpu"], title="tpuctl recipe")
    return {"$schema": _AsTyped.schema_dialect, **schema}


def _one_or_more(listed: JsonSchemaValue) -> JsonSchemaValue:
    about = {key: value for key, value in listed.items() if key in ("description", "default")}
    several = {key: value for key, value in listed.items() if key not in about}
    return {**about, "anyOf": [listed["items"], several]}
