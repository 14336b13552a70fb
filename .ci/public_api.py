"""Lists the public API of the crate `conga` in docs/api.txt. Run `cargo doc --no-deps -p conga --lib` first.

It reads rustdoc's HTML, since only that shows the items that come from the internal crates. For the same reason it
checks what `missing_docs` cannot: that those items have docs too, and that async calls say what cancelling does.
"""

import argparse
import difflib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LISTING = ROOT / "docs" / "api.txt"
HEADING = "The public API of the crate `conga`, as .ci/public_api.py lists it.\n"

# Other crates' items, and second names for our own.
BY_NAME_ONLY = re.compile(r"conga::(prelude::\w+|b?f16)")
# The compiler's markers, and the means by which values travel.
UNLISTED_TRAITS = re.compile(
    r"\b(Freeze|(Ref)?UnwindSafe|(Unsafe)?Unpin|StructuralPartialEq"
    r"|Archive|Portable|FromPrimitive|(Serialize|Deserialize|CheckBytes)<.*>) for "
)
VOID_TAGS = {"br", "hr", "img", "input", "link", "meta", "wbr"}


@dataclass
class Element:
    tag: str
    attributes: dict[str, str | None]
    children: list["Element | str"] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.attributes.get("id") or ""

    def is_a(self, name: str) -> bool:
        return name in (self.attributes.get("class") or "").split()

    def walk(self) -> Iterator["Element"]:
        yield self
        for child in self.children:
            if isinstance(child, Element):
                yield from child.walk()

    def text(self) -> str:
        if self.tag == "summary" or self.is_a("tooltip") or self.is_a("anchor"):
            return ""
        text = "".join(child if isinstance(child, str) else child.text() for child in self.children)
        return f" {text} " if self.tag == "div" else text


class Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.open = [Element("", {})]
        self.feed(path.read_text(encoding="utf-8"))
        self.elements = list(next(each for each in self.open[0].walk() if each.id == "main-content").walk())

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        element = Element(tag, dict(attrs))
        self.open[-1].children.append(element)
        if tag not in VOID_TAGS:
            self.open.append(element)

    def handle_endtag(self, tag: str) -> None:
        if self.open[-1].tag == tag:
            self.open.pop()

    def handle_data(self, data: str) -> None:
        self.open[-1].children.append(data)


@dataclass
class Member:
    """An impl, or a method, constant, type, field or variant, under one of the page's headings."""

    heading: str
    id: str
    code: str
    docs: str = ""


def one_line(code: str) -> str:
    """The same wherever rustdoc breaks its lines."""
    code = " ".join(code.split())
    return re.sub(r"(?<=[(<]) |,? (?=[)>])|,$|,(?= })", "", code)


def members(page: Page) -> list[Member]:
    found: list[Member] = []
    heading = ""
    for element in page.elements:
        if element.tag == "h2" and element.is_a("section-header"):
            heading = element.id
        elif element.is_a("structfield") or (element.tag == "section" and heading):
            header = next((each for each in element.walk() if each.is_a("code-header")), element)
            found.append(Member(heading, element.id, one_line(header.text())))
        elif element.is_a("docblock") and found and found[-1].heading == heading:
            found[-1].docs += element.text()
    return found


def declaration(page: Page) -> list[str]:
    """An enum has a line for each variant, and a trait for each item."""
    code = next(each for each in page.elements if each.is_a("item-decl")).text()
    code = re.sub(r"^ *//.*$", "", code, flags=re.MULTILINE)
    head, brace, body = code.partition("{")
    if not brace or "\n" not in body:
        return [one_line(code)]
    entries = re.split(r"\n(?=    [^ })])", body.rstrip().removesuffix("}"))
    return [one_line(head), *("    " + one_line(entry) for entry in entries if entry.strip())]


def describe(name: str, page: Page, faults: list[str]) -> list[str]:
    if not any(each.is_a("top-doc") for each in page.elements):
        faults.append(f"{name} has no docs")
    impls: dict[str, list[str]] = {}
    inside: list[str] = []
    for member in members(page):
        is_impl = member.id.startswith("impl-")
        if re.match("blanket|deref-methods", member.heading):
            continue
        if is_impl:
            inside = [] if UNLISTED_TRAITS.search(member.code) else impls.setdefault(member.code, [])
        elif re.match("trait-impl|synthetic|foreign|implementors", member.heading):
            inside.extend([member.code] if member.code.startswith("type ") else [])
        else:
            inside.extend([member.code] if member.heading == "implementations" else [])
            if not member.docs.strip():
                faults.append(f"{name}: {member.id} has no docs")
            elif re.search(r"async fn|-> impl (Future|Stream)", member.code) and "Cancel safety" not in member.docs:
                faults.append(f"{name}: {member.id} does not say what cancelling does")

    lines, plain = declaration(page), []
    for header, items in sorted(impls.items()):
        if not items and (trait := re.fullmatch(rf"impl (\S+) for {name.rpartition(':')[2]}", header)):
            plain.append(trait[1])
        else:
            lines += [header, *("    " + item for item in sorted(items, key=lambda item: re.sub(".*?fn ", "", item)))]
    return lines + ([f"implements {', '.join(plain)}"] if plain else [])


def module(name: str, folder: Path, faults: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each item's path, and its lines."""
    for entry in (each for each in Page(folder / "index.html").elements if each.tag == "dt"):
        if entry.id.startswith("reexport."):
            yield f"{name}::{entry.id.removeprefix('reexport.')}", [one_line(entry.text())]
            continue
        link = next(each for each in entry.walk() if each.tag == "a")
        path, file = f"{name}::{link.text()}", folder / (link.attributes["href"] or "")
        if link.is_a("mod"):
            yield from module(path, file.parent, faults)
        else:
            yield path, [] if BY_NAME_ONLY.fullmatch(path) else describe(path, Page(file), faults)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the listing differs, and write nothing")
    check = parser.parse_args().check
    folder = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "doc" / "conga"
    if not (folder / "index.html").exists():
        parser.error(f"{folder} has no docs: run `cargo doc --no-deps -p conga --lib`")

    faults: list[str] = []
    items = sorted(module("conga", folder, faults))
    listing = HEADING + "".join(f"\n{path}\n" + "".join(f"    {line}\n" for line in lines) for path, lines in items)
    if not check:
        LISTING.write_text(listing, encoding="utf-8")
    elif (listed := LISTING.read_text(encoding="utf-8")) != listing:
        sys.stderr.writelines(difflib.unified_diff(listed.splitlines(True), listing.splitlines(True), "listed", "now"))
        faults.append("the public API has changed: if that is meant and breaks no user, run .ci/public_api.py")
    sys.stderr.writelines(f"{fault}\n" for fault in faults)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
