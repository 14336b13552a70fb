#!/usr/bin/env python3
"""Fails if the top-level modules of any crate import each other in a circle."""

import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Comments and strings name modules without importing them, and tests may use anything.
NOT_CODE = re.compile(
    r'//[^\n]*|"(?:\\.|[^"\\])*"|\'"\'|#\[cfg\(test\)\]\s*(?:mod \w+ \{|#\[(?:tokio::)?test\]).*', re.DOTALL
)
TEST_FILE = re.compile(r"tests?\.rs$|^testing\.rs$|^models\.rs$")


def code(path: Path) -> str:
    return NOT_CODE.sub("", path.read_text())


def first_names(text: str, start: int) -> list[str]:
    """The first name of each path in the `use` tree or path that begins at `start`."""
    if text[start] != "{":
        return re.findall(r"^\w+", text[start : start + 100])
    names, depth = [], 0
    for token in re.finditer(r"([{,])\s*(\w*)|}", text[start:]):
        depth += {"{": 1, ",": 0, None: -1}[token[1]]
        if depth == 0:
            break
        if depth == 1 and token[2]:
            names.append(token[2])
    return names


def imports(root: Path) -> dict[str, dict[str, Path]]:
    """For each module, those that it imports, each with a file that does."""
    folder = root.parent
    files = [path for path in sorted(folder.rglob("*.rs")) if path != root and not TEST_FILE.search(path.name)]
    files = [path for path in files if path.relative_to(folder).parts[0] != "bin"]
    modules = {Path(path.relative_to(folder).parts[0]).stem for path in files}
    homes = {module: module for module in modules}
    for module, names in re.findall(r"(?m)^(?:pub )?use (?:crate::)?(\w+)::([^;]*);", code(root)):
        if module in modules:
            homes |= dict.fromkeys(re.findall(r"\b[A-Za-z_]\w*\b(?!::)", names), module)
    graph: dict[str, dict[str, Path]] = {module: {} for module in modules}
    # A crate's error type names what its modules report.
    for path in (path for path in files if path.name != "error.rs"):
        parts, text = path.relative_to(folder).parts, code(path)
        module, depth = Path(parts[0]).stem, len(parts) - (path.name == "mod.rs")
        for found in re.finditer(rf"(?<![\w$:])(?:crate::|{'super::' * depth})", text):
            for name in first_names(text, found.end()):
                if homes.get(name, module) != module:
                    graph[module].setdefault(homes[name], path)
    return graph


def main() -> int:
    patterns = ["src/lib.rs", "src/bin/*/main.rs", "actors/src/lib.rs", "crates/*/src/lib.rs", "python/src/lib.rs"]
    circles = 0
    for root in (root for pattern in patterns for root in sorted(ROOT.glob(pattern))):
        graph = imports(root)
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            circle = error.args[1][::-1]
            print(f"{root.parent.relative_to(ROOT)} has a circle of imports:", file=sys.stderr)
            for module, imported in zip(circle, circle[1:], strict=False):
                print(f"  {graph[module][imported].relative_to(ROOT)} imports {imported}", file=sys.stderr)
            circles += 1
    return int(circles > 0)


if __name__ == "__main__":
    sys.exit(main())
