"""Runs the snippets of the README and the docs, and follows their links.

A comment `<!-- given: code -->` just before a snippet sets up the names that the snippet takes for granted.
"""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

import tilefold

ROOT = Path(__file__).parents[2]
BUILD = Path(tilefold.__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
SNIPPET = re.compile(r"^(?:<!-- given:\s((?:(?!-->).)*)-->\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

needs_build = pytest.mark.skipif(not (BUILD / "tilefold").is_file(), reason="needs the library and the command")


def name_of(page):
    return str(page.relative_to(ROOT))


def snippets(page, *languages):
    return [(given, code) for given, language, code in SNIPPET.findall(page.read_text()) if language in languages]


def pages_with(*languages):
    return [pytest.param(page, id=name_of(page)) for page in PAGES if snippets(page, *languages)]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEFOLD_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("page", pages_with("python"))
def test_python(page):
    names = {"__name__": "snippet"}
    for given, code in snippets(page, "python"):
        exec(given + "\n" + code, names)


@needs_build
@pytest.mark.parametrize(
    ("language", "compiler", "headers"),
    [
        ("cpp", "c++ -std=c++20", ["tilefold/tilefold.hpp", "vector"]),
        ("c", "cc -std=c99", ["tilefold/tilefold.h", "stdio.h", "stdlib.h"]),
    ],
)
def test_compiled(language, compiler, headers):
    """One program has every snippet as a function, but for those that define one."""
    parts, calls = [f"#include <{header}>" for header in headers], []
    for page in PAGES:
        for given, code in snippets(page, language):
            if code.startswith("static "):
                parts.append(code)
            else:
                calls.append(f"snippet{len(calls)}();")
                parts.append(f"void {calls[-1][:-1]} {{  // {page.name}\n{given}\n{code}}}")
    assert calls
    source = Path(f"snippets.{language}")
    source.write_text("\n".join([*parts, "int main(void) {", *calls, "}"]))
    libraries = [BUILD / "libtilefold.a", "-lstdc++", "-lm", "-pthread", "-ldl"]
    subprocess.run([*compiler.split(), "-I", ROOT / "include", source, *libraries, "-o", "snippets"], check=True)
    subprocess.run(["./snippets"], check=True)


def commands():
    lines = [line for page in PAGES for _, code in snippets(page, "sh", "") for line in re.split(r"(?<!\\)\n", code)]
    found = (re.match(r"(?:\$ )?(?:\w+=\S+ )*tilefold (.*)", line.replace("\\\n", " ")) for line in lines)
    return [match[1] for match in found if match]


@needs_build
@pytest.mark.parametrize("command", commands())
def test_command(command):
    """Runs with its own options, but with one small layer in place of a suite."""
    Path("small.jsonl").write_text('{"op": "conv", "x": [1, 8, 12], "w": [8, 1, 3], "groups": 8}')
    command = re.sub(r" (-f|--filter|--seconds) +\S+", "", re.sub(r"\S+\.jsonl", "small.jsonl", command))
    arguments = shlex.split(command, comments=True)
    if arguments[0] in ("bench", "tune"):
        arguments += ["--seconds", "0.001"]
    done = subprocess.run([BUILD / "tilefold", *arguments], capture_output=True, text=True)
    if done.returncode == 2 and re.search("CUDA is not available|NVRTC could not be loaded", done.stderr):
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    prose = re.sub(r"`[^`]*`", "", SNIPPET.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings], path
