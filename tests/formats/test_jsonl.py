import json

import pytest

from farm.formats import read
from farm.formats.jsonl import _FORMS
from farm.task import InputError, Limits, PilotOptions, Task


def test_each_kind_of_line(items):
    assert items(
        "t.jsonl",
        '{"cmd": "a: b", "cpus": 1, "id": null}\n// why\n{"limit": {"fit": 2}}\n'
        '{"pilot": {"rank": "Mips"}}\n{"call": "m:f", "args": [[1], {"a": 2}]}',
    ) == [
        Task("a: b"),
        Limits({"fit": 2}),
        PilotOptions({"rank": "Mips"}),
        Task(call="m:f", args=[[1], {"a": 2}]),
    ]


def test_every_field_has_a_form_to_show():
    assert set(_FORMS) == {*Task.__struct_fields__, "limit", "pilot"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"cmd": "a", "retrys": 1}', 'unknown field "retrys". Did you mean "retries"?'),
        ('{"CMD": "a"}', 'Did you mean "cmd"?'),
        ('{"zzz": "a"}', "The fields are cmd, call"),
        ('{"cmd": ["a", 7]}', '"cmd" cannot be ["a",7]. Write it as ["./model", "7"]'),
        ('{"cmd": "a", "after": "b"}', '"after" cannot be "b". Write it as ["fit"]'),
        ('{"cmd": "a", "count": -1}', '"count" cannot be -1'),
        ('{"cmd": "a", "env": {"": "1"}}', '"env" cannot be'),
        ('{"limit": {"fit": 0}}', '"limit" cannot be {"fit":0}'),
        ('{"cmd": "a", "limit": {"fit": 1}}', "a line of its own"),
        ('{"cmd": "a", "cmd": "b"}', '"cmd" is given twice'),
        ('{"cmd": "a", "env": {"A": "1", "A": "2"}}', '"A" is given twice'),
        ('{"cmd": "a",}', "Remove the last comma"),
        ('{"cmd": "a"},', "no comma after it"),
        ("{'cmd': 'a'}", "plain double quotes"),
        ('{"cmd": "grep \\d"}', "Write a backslash as"),
        ('{"cmd": "a", "sandbox": True}', "Write true"),
        ('{\n  "cmd": "a"\n}', "jq -c"),
        ('{"call": "m:f", "args": [NaN]}', "Write NaN"),
        ('["echo", "a"]', "a task is a JSON object"),
        ('{"call": "m:f", "args": ' + "[" * 200 + "]" * 200 + "}", "more than 100 deep"),
        ('{"call": "m:f", "args": ' + "[" * 200_000, "more than 100 deep"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_gives_its_place_cause_and_fix(refusal, line, message):
    said = refusal("t.jsonl", '{"cmd": "fine"}\n\n' + line)
    assert said.startswith("t.jsonl:3: ")
    assert message in said


@pytest.mark.parametrize("indent", [None, 2])
def test_one_array_gives_the_same_tasks(items, indent):
    tasks = [{"cmd": "é"}, {"cmd": "é"}, {"limit": {"a": 1}}]
    assert items("t", json.dumps(tasks, indent=indent)) == [Task("é"), Task("é"), Limits({"a": 1})]


def test_errors_in_an_array_name_their_line(refusal):
    start = '\n[\n{"cmd":\n"a"},\n'
    assert refusal("t", start + '{"cmd": 1}]').startswith('t:5: "cmd" cannot be 1')
    assert refusal("t", start + "{cmd}\n]").startswith("t:5: JSON is malformed")


def test_lines_are_given_before_later_ones_are_read(write):
    lines = read(write("t.jsonl", '{"cmd": "a"}\nbad'))
    assert next(lines).item == Task("a")
    with pytest.raises(InputError):
        next(lines)
