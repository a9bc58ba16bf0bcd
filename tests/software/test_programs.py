import pytest

from farm.software.programs import programs


@pytest.mark.parametrize(
    ("cmd", "expected"),
    [
        (["./model", "data/x"], {"model": True}),
        (["/bin/true", "./x"], {}),
        (["python3", "-u", "fit.py", "other.py"], {"fit.py": True}),
        (["python3", "-c", "print(1)"], {}),
        (["python3", "-m", "fit"], {"fit.py": False}),
        (["sh", "-c", "./a | ./b"], {"a": False, "b": False}),
        (["env", "A=b", "timeout", "10", "../bin/model"], {"../bin/model": True}),
        ("x=1; time ./pi", {"pi": True}),
        ("A=b/c ./model > out/x 2>&1", {"model": True}),
        ("cd run1 && ../model", {"model": True}),
        ("echo start; './my model' --fast", {"my model": False}),
        ("gcc -o x x.c && ./x", {}),
        ("for i in 1 2; do bash step.sh $i; done", {"step.sh": False}),
        ('echo "$(./inner 1)"', {"inner": False}),
        ("source env/bin/activate; python fit.py", {"env/bin/activate": False, "fit.py": False}),
        ("$HOME/bin/x; ~/y; ./run$i", {}),
        ("awk '{print $1/2}' in.txt", {}),
        ("echo a/b # ./c", {}),
        ("(cd sub; true); ./y", {"y": False}),
        ("d=$(cd sub; pwd); (cd other); ./y", {"y": False}),
        ("cd sub; cd - >/dev/null; ./y", {"y": True}),
        ("echo $((4/2))", {}),
        ("x=$((a/b)); echo $x", {}),
        ("files=(a/b c/d); echo $files", {}),
        ("python3 - <<END\nx = 1\nEND", {}),
    ],
)
def test_finds_what_runs_by_a_relative_path(cmd, expected):
    found = dict(programs(cmd, ""))
    assert {path: sure for path, sure in found.items() if sure or path in expected} == expected


def test_paths_start_at_the_tasks_own_directory():
    assert programs(["./model"], "sub") == [("sub/model", True)]
    assert programs(["./model"], "/opt") == []
