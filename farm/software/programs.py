"""Finds the files that a command runs by a relative path, so that they are staged and watched."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache

_WRAPPERS = {
    *("!", "{", "if", "then", "else", "elif", "while", "until", "do", "time", "exec", "command"),
    *("env", "nice", "nohup", "timeout", "stdbuf", "taskset", "ionice", "setsid", "xargs"),
    *("numactl", "mpirun", "mpiexec", "srun", "valgrind", "strace"),
}
_SHELL = re.compile(r"(ba|da|z|k|c|tc)?sh")
_INTERPRETER = re.compile(
    r"(python|pypy|perl|ruby|lua|php|tclsh)[\d.]*|node|Rscript|R|julia|octave|gnuplot|java|[gm]?awk"
    r"|source|\."
)
_TOKEN = re.compile(
    r"""(?P<comment>\#.* | \$?\(\([^\n]*?\)\) | \w+\+?=\([^()]*\))
    | (?P<redirect>&>>?|\d*[<>]+[&|]?(?!\()) | (?P<end>[$<>]\(|[;&|()`\n])
    | (?:[^\s;&|()<>`'"\\$]+ | \$(?!\() | \\. | '[^']*' | "(?:[^"\\]|\\.)*")+""",
    re.VERBOSE,
)
_ASSIGNMENT = re.compile(r"\w+=")
_NOT_LITERAL = re.compile(r"[$`*?\[~]")
_PLAIN_ABSOLUTE = re.compile(r"(/[\w./+-]+) [\w ./+=:,@%-]*\Z")
_MOST_DEPTH = 8


def programs(cmd: Sequence[str] | str, cwd: str) -> list[tuple[str, bool]]:
    """Each one's path from the submit directory, and whether it is sure to be needed at the start.

    One that follows another command may be made by it, so it is staged only if it is there.
    """
    if isinstance(cmd, str):
        if (plain := _PLAIN_ABSOLUTE.match(cmd)) and not _role(plain[1]):
            return []
        found = _in_line(cmd, 0)
    elif not _role(cmd[0]):
        return []
    else:
        found = _in_command(cmd, 0)
    paths = ((os.path.normpath(os.path.join(cwd, path)), sure) for path, sure in found)
    return [(path, sure) for path, sure in paths if not os.path.isabs(path)]


@lru_cache(1024)
def _role(word: str) -> str:
    name = os.path.basename(word)
    if name in _WRAPPERS or _ASSIGNMENT.match(word):
        return "wrapper"
    if _SHELL.fullmatch(name):
        return "shell"
    if _INTERPRETER.fullmatch(name):
        return "interpreter"
    return "program" if "/" in word and not word.startswith("/") else ""


def _in_line(line: str, depth: int) -> Iterator[tuple[str, bool]]:
    words: list[str] = []
    made: set[str] = set()  # by this very line
    folder, before, first, redirect = "", "", True, ""
    outside: list[str] = []  # the folder around each open subshell
    for token in _TOKEN.finditer(line + "\n") if depth < _MOST_DEPTH else ():
        if token.lastgroup == "redirect":
            redirect = token[0]
        elif token.lastgroup is None:
            word = _unquote(token[0])
            if ">" in redirect or words[-1:] == ["-o"]:
                made.add(os.path.normpath(os.path.join(folder, word)))
            if not redirect:
                words.append(word)
            if '"' in token[0] and "$(" in word:
                inner = _in_line(word[word.index("$(") + 2 :], depth + 1)
                yield from ((os.path.join(folder, path), False) for path, _ in inner)
            redirect = ""
        elif token.lastgroup == "end":
            if words in (["cd", "-"], ["popd"]):
                folder, before = before, folder
            elif words[:1] in (["cd"], ["pushd"]):
                folder, before = os.path.join(folder, words[-1] if words[1:] else "~"), folder
            elif not all(map(_ASSIGNMENT.match, words)):
                for path, sure in _in_command(words, depth):
                    path = os.path.normpath(os.path.join(folder, path))
                    if path not in made and not _NOT_LITERAL.search(path):
                        yield path, sure and first and token[0] not in "(|" and "<<" not in line
                first = False
            words = []
            if token[0].endswith("("):
                outside.append(folder)
            elif token[0] == ")" and outside:
                folder = outside.pop()


def _in_command(words: Sequence[str], depth: int) -> Iterator[tuple[str, bool]]:
    at, sure = 0, True
    while at < len(words) and (
        _role(words[at]) == "wrapper" or (at and re.match(r"[-\d]|[A-Z]+$", words[at]))
    ):
        sure &= not words[at].startswith("-") and words[at] not in ("if", "while", "until", "!")
        if (
            os.path.basename(words[at]) in _WRAPPERS
            and "/" in words[at][1:]
            and words[at][0] != "/"
        ):
            yield words[at], False
        at += 1
    if at == len(words):
        return
    word, role = words[at], _role(words[at])
    if "/" in word:
        yield word, sure
    if role not in ("shell", "interpreter"):
        if not sure:  # that may have been the value of a wrapper's option
            yield from ((other, False) for other in words[at + 1 :] if other.startswith("./"))
        return
    sure &= word not in ("source", ".", "java", "R") and not word.endswith("awk")
    for argument, following in zip(words[at + 1 :], [*words[at + 2 :], ""], strict=False):
        if role == "shell" and re.fullmatch(r"-[a-z]*c[a-z]*", argument):
            yield from ((path, sure and s) for path, s in _in_line(following, depth + 1))
        elif argument == "-m":
            yield following.partition(".")[0] + ".py", False
        elif argument.startswith("-") and argument not in ("-", "-c", "-e", "-E"):
            sure = sure and argument in ("-u", "-B", "-O")
            continue
        elif argument in ("-e", "-E") and role == "shell":
            continue
        elif argument and not argument.startswith("-"):
            yield argument, sure
            if not sure and "." not in argument:  # an option's value, most likely
                continue
        return


def _unquote(word: str) -> str:
    return (
        "".join(shlex.split(word))
        if re.search(r"""['"\\]""", word[:4096]) and len(word) < 65536
        else word
    )
