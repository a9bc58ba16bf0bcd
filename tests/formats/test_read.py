"""What all readers share: telling the kind of a file, and the ways in which people save one."""

import os
import subprocess
import sys

import pytest

from farm.formats import read
from farm.task import MAX_LINE_BYTES, InputError, Task

SAMPLES = {
    "jsonl": '{"cmd": "echo é日本"}\n{"cmd": ["a"]}\n',
    "lines": "echo é日本\nx=1; ./a\n",
    "submit": "x=é日本\nexecutable=a\narguments=$(x) \\\n b\nqueue y from (\n1\n)\n",
    "dag": 'job A {\nexecutable = a\narguments = $(x)\n}\nvars A x="é日本"\n',
}
SAVED = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "remarks": lambda text: f"\n# queue 1\n \t\n{text}\n  # the end\n",
    "trailing spaces": lambda text: text.replace("\n", " \t\n"),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("kind", SAMPLES)
def test_files_as_people_save_them_are_told_by_content(items, kind, way):
    clean = items("work", SAMPLES[kind], kind)
    assert "é日本" in str(clean[0].cmd)
    assert items("work", SAVED[way](SAMPLES[kind])) == clean


@pytest.mark.parametrize(
    "line",
    [
        "{ date; ls; } > log",
        '{ "$program" 1; }',
        '[ "$x" = 1 ] || ./a',
        "[[ -f x ]] && ./a",
        "node app.js 1",
        "executable=./a; $executable",
        "queue_length=1 ./a",
        "script -c ./a log",
    ],
)
def test_bash_that_looks_like_something_else(items, line):
    assert items("work", line) == [Task(line, literal=True)]


def test_a_submit_file_is_known_however_late_it_shows(items):
    macros = "".join(f"macro{number}=1\n" for number in range(5000))
    assert items("submit.from", f"{macros}executable=a\nqueue\n")[0].cmd == ["./a"]


def test_the_ending_decides_and_type_overrules_it(items, refusal):
    assert "a.sub:1: this is no submit statement" in refusal("a.sub", "rm x\n")
    assert 'a.dag:1: unknown statement "rm"' in refusal("a.dag", "rm x\n")
    assert "--type lines" in refusal("a.jsonl", "rm x\n")
    assert "--each a.csv" in refusal("a.csv", "rm,x\n")
    assert items("a.sub", "queue 1\n", "lines")[0].cmd == "queue 1"


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_pipe_is_read_once(items, kind):
    outlet, inlet = os.pipe()
    os.write(inlet, ("\ufeff" + SAMPLES[kind]).encode())
    os.close(inlet)
    found = [line.item for line in read(f"/dev/fd/{outlet}")]
    os.close(outlet)
    assert found == items("work", SAMPLES[kind])


def test_standard_input_loads_only_its_own_reader():
    script = """import sys, farm.formats
print(*(line.origin for line in farm.formats.read("-")))
print(*sorted(name for name in sys.modules if name.startswith(("farm.formats.", "htcondor"))))"""
    said = subprocess.check_output([sys.executable, "-c", script], input=b'\n{"cmd": "a"}')
    assert said.split() == [b"-:2", b"farm.formats.jsonl", b"farm.formats.text"]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_other_encodings_are_named(refusal, encoding):
    line = 2 if encoding == "latin-1" else 1
    assert f"work:{line}: this is not UTF-8" in refusal("work", "a\né\n".encode(encoding))


def test_long_lines_have_a_limit_in_bytes(items, refusal):
    assert len(items("work", "echo " + "x" * 320_000)[0].cmd) == 320_005
    assert "work:2: the line is longer" in refusal("work", "a\n" + "é" * (MAX_LINE_BYTES // 2 + 1))


@pytest.mark.parametrize(("path", "cause"), [("absent", "No such file"), (".", "Is a directory")])
def test_a_file_that_cannot_be_read(write, path, cause):
    with pytest.raises(InputError, match=f"^{path}: {cause}"):
        list(read(path))
