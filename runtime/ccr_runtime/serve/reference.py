"""The OpenAPI schema as a plain page that needs no script."""

from html import escape
from typing import Any


def reference_page(schema: dict[str, Any]) -> str:
    sections = [
        _section(f"{method.upper()} {path}", operation, schema["components"]["schemas"])
        for path, operations in schema["paths"].items()
        for method, operation in operations.items()
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>CCR API</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        '<link rel="stylesheet" href="page.css"><article><h1>CCR API</h1>'
        '<p>Requests are multipart/form-data. The full schema is <a href="openapi.json">openapi.json</a>.</p>'
        f"{''.join(sections)}</article></html>"
    )


def _section(title: str, operation: dict[str, Any], schemas: dict[str, Any]) -> str:
    rows = []
    for content in operation.get("requestBody", {}).get("content", {}).values():
        form = schemas[content["schema"]["$ref"].rpartition("/")[2]]
        rows += [
            (name + " (required)" * (name in form.get("required", ())), field.get("description", ""))
            for name, field in form["properties"].items()
        ]
    rows += [(status, response["description"]) for status, response in operation["responses"].items()]
    table = "".join(f"<tr><th>{escape(name)}</th><td>{escape(text)}</td></tr>" for name, text in rows)
    return f"<h2>{escape(title)}</h2><p>{escape(operation['description'])}</p><table>{table}</table>"
