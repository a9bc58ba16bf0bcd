"""Results as CSV that a spreadsheet can open without running any of it."""

import csv
import json
import re
import shlex
from collections.abc import Iterable
from math import inf
from typing import Any, TextIO

from ..task import Result

_FIELDS = [field for field in Result.__struct_fields__ if field != "columns"]
_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r" *[+-]([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?%?\s*")


def results_csv(records: Iterable[dict[str, Any]], columns: list[str], out: TextIO) -> None:
    """One row a result, after the cells of its table row."""
    headings = []
    for name in columns:
        heading = name
        while heading in _FIELDS or heading in headings or (heading != name and heading in columns):
            heading = "column_" + heading
        headings.append(heading)
    writer = csv.writer(out)
    writer.writerow(map(_cell, headings + _FIELDS))
    for record in records:
        cells = record.get("columns") or {}
        if isinstance(record.get("cmd"), list):
            record = record | {"cmd": shlex.join(record["cmd"])}
        writer.writerow(map(_cell, [*map(cells.get, columns), *map(record.get, _FIELDS)]))


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if type(value) in (int, float) and abs(value) < inf:
        return repr(value)
    text = value if isinstance(value, str) else _json(value)
    text = text.replace("\0", "\N{REPLACEMENT CHARACTER}")
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
