import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from farm.formats.table import results_csv, sweep
from farm.placeholders import for_attempt
from farm.task import InputError, Task

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
AWKWARD = [*" \t\n\"',;#\\{}$é日", "{a}", "{index}", "{attempt}", "$(date)", "007", "-5"]
cells = st.lists(st.sampled_from(AWKWARD), max_size=5).map("".join)


@pytest.fixture
def tasks(write):
    def tasks(tables, *cmd, sep=None, **fields):
        tables = [tables] if isinstance(tables, str) else tables
        paths = [write(f"t{number or ''}.csv", text) for number, text in enumerate(tables)]
        return [line.item for line in sweep(paths, Task(["p", *cmd], **fields), sep)]

    return tasks


@pytest.fixture
def words(tasks):
    return lambda *args, **fields: [task.cmd[1:] for task in tasks(*args, **fields)]


@pytest.mark.parametrize(
    "table",
    [
        'a,b\n007,"1,5"\n-5,é\n',
        "\ufeffa;b\r\n007;1,5\r\n-5;é",
        "a\tb\n007\t1,5\n-5\té\n",
        "a  b\n007 1,5\n  -5\té \n",
        'a , b\n007 , "1,5"\n-5 , é\n',
        'Sweep of a and b\nsep=,\n\n"a","b"\n007,"1,5"\n,\n\n-5,é\n',
        "Title;;\n;;\na;b;\n007;1,5;\n-5;é;\n",
        "# a;b\n007;1,5\n# a comment\n-5;é\n",
        "# a, b\n;b;a\n0;1,5;007\n1;é;-5\n",
    ],
)
def test_tables_as_people_save_them(tasks, table):
    found = tasks(table, "{a}", "--b={b}")
    assert [task.cmd for task in found] == [["p", "007", "--b=1,5"], ["p", "-5", "--b=é"]]
    assert found[0].columns == {"a": "007", "b": "1,5"}


@seeded
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_cell_reaches_the_program_as_typed(tasks, rows, sep):
    rows = [row for row in rows if "".join(row).strip()]
    table = io.StringIO()
    csv.writer(table, delimiter=sep, quoting=csv.QUOTE_ALL).writerows([("a", "b"), *rows])
    found = tasks(table.getvalue(), "{a}", "x{b}{a}", "${a}", "{print $1}", "{{a}}")
    assert [for_attempt(task, 0).cmd for task in found] == [
        ["p", a, f"x{b}{a}", "${a}", "{print $1}", "{a}"] for a, b in rows
    ]


def test_one_column_is_not_split(words):
    assert words("dose (mg)\n1,5\n#ff0000\n; rm x\n", "{dose (mg)}") == [
        ["1,5"],
        ["#ff0000"],
        ["; rm x"],
    ]


def test_numbered_columns_have_no_header(words):
    assert words("-1 2\n3  4\n", "{2}", "{1}") == [["2", "-1"], ["4", "3"]]
    assert words("a; b,1\nc,2\n", "{1}") == [["a; b"], ["c"]]
    assert words('1, "a,b"\n2, c\n', "{2}") == [["a,b"], ["c"]]
    assert words('"two\nlines",1\n', "{2}") == [["1"]]
    assert words("two words\n", "{1}") == [["two words"]]
    assert words("a|b\n", "{2}", sep="|") == [["b"]]


def test_several_tables_make_the_product(words):
    expected = [["1", "x"], ["1", "y"], ["2", "x"], ["2", "y"]]
    assert words(["a,note\n1,\n2,\n", "b;note\nx;\ny;\n", "c\n0\n"], "{a}", "{b}") == expected
    assert words(["1\n2\n", "x\ny\n"], "{1}", "{2}") == expected


def test_the_runs_own_placeholders_are_left_for_it(tasks):
    (task,) = tasks("a\n1\n", "{index}{attempt}", count=2, inputs=["{a}.in"], stdout="{a}-{id}")
    assert task == Task(
        ["p", "{index}{attempt}"], count=2, inputs=["1.in"], stdout="1-{id}", columns={"a": "1"}
    )
    assert tasks([], "{index}", count=3) == [Task(["p", "{index}"], count=3)]


def test_a_column_may_have_the_name_of_a_placeholder(words):
    assert words("id,index\n7,8\n", "{id}", "{index}", count=2) == [["7", "8"]]


def test_letter_case_matters_only_where_it_must(words, tasks):
    assert words("Title\nALPHA,n,N\n1,2,3\n", "{alpha}", "{N}", "{n}") == [["1", "3", "2"]]
    assert tasks("ID\n7\n", "{ID}", stdout="{id}")[0].stdout == "{id}"


def test_a_script_finds_the_header_by_its_variables(tasks):
    (task,) = tasks("Title\nmy rate,b\n1,2\n", "sh", "-c", 'echo $FARM_COL_MY_RATE "$0"')
    assert task.columns == {"my rate": "1", "b": "2"}
    assert tasks("a\n1\n", "sh", "-c", 'echo "$0"', "{a}")[0].cmd[-1] == "1"


@pytest.mark.parametrize(
    ("table", "cmd", "message"),
    [
        ("T\nalpha,b\n1,2\n", ["{alpah}"], 't.csv:2: no column "alpah". Did you mean "alpha"?'),
        ("my rate\n1\n", ["{my rat}"], 'Did you mean "my rate"?'),
        ("a\n1\n", ["{a}", "{print}"], "Write {{print}}"),
        ("a\n1\n", ["{a}", "{index}"], 'no column "index"'),
        ("1,2\n", ["{3}"], 'no column "3"'),
        ("a,b\n1,2\n", ["$FARM_COL_C"], "no column gives $FARM_COL_C"),
        ("α,β\n1,2\n", ["$FARM_COL__"], "several columns"),
        ("a,a\n1,2\n", ["{a}"], 't.csv:1: there are two columns "a"'),
        ('a,b\n"1\n",2\n1,5,2\n', ["{a}"], "t.csv:4: expected 2 cells in the row, but found 3"),
        ("a,b\n1\n", ["{a}"], "t.csv:2: expected 2 cells in the row, but found 1"),
        ('a,b\n1,2\n"3,4\n5,6\n', ["{a}"], "t.csv:3: a quoted cell does not end"),
        ("a,b\n1,2\na,b\n", ["{a}"], "t.csv:3: the header is repeated"),
        ("a,b\n# 1,2\n", ["{a}"], "t.csv:2: this could be a comment or a row"),
        ("Title\na,b\n1,2\n", [], "t.csv:2: is this the header"),
        ("\nTitle,,\n1,2,3\n", ["{1}"], "t.csv:2: this looks like a title"),
        ("\n,,\n", ["{a}"], "the table is empty"),
        ("a\n{attempt}\n", ["{a}", "{attempt}"], "t.csv:2: a cell would be mixed up"),
        ("a\n1\n", ["sh", "-c", "echo {a}"], 'Write "$FARM_COL_A"'),
        ("a\n1\n", ["/bin/bash", "-eo", "pipefail", "-lc", "--", "echo {a}"], "shell script"),
    ],
)
def test_refusals(tasks, table, cmd, message):
    with pytest.raises(InputError) as caught:
        tasks(table, *cmd)
    assert message in str(caught.value)


def written(record, columns):
    out = io.StringIO()
    results_csv([record], columns, out)
    header, row = csv.reader(io.StringIO(out.getvalue(), newline=""))
    return dict(zip(header, row, strict=True))


def test_cells_stand_beside_the_result():
    columns = {"a": "007", "id": "mine", "column_id": "too"}
    record = {"id": "1", "cmd": ["p", "a b"], "value": {"x": 1}, "columns": columns}
    row = written(record, [*columns, "absent"])
    assert list(row.items())[:5] == [
        ("a", "007"),
        ("column_column_id", "mine"),
        ("column_id", "too"),
        ("absent", ""),
        ("id", "1"),
    ]
    assert (row["cmd"], row["value"], row["reason"]) == ("p 'a b'", '{"x":1}', "")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+A1", "@SUM(A1)", "\t=1", " =1", "-1\n=2"])
def test_nothing_runs_as_a_formula(text):
    row = written({"stdout": text, "columns": {text: text}}, [text])
    assert row["stdout"] == row["'" + text] == "'" + text


@pytest.mark.parametrize("value", ["-5", "+1e-3", "-1,5", "-.5\n", "a=b", -9, -0.25])
def test_numbers_stay_numbers(value):
    assert written({"value": value}, [])["value"] == str(value)
