"""Build XML from arbitrary text."""

import re
from collections.abc import Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

# XML 1.0 cannot represent these characters, even as references.
_INVALID_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def create_element(
    tag: str, *children: Element, attributes: Mapping[str, object] = {}, text: str = ""
) -> Element:
    element = Element(tag, {name: str(value) for name, value in attributes.items()})
    element.text = text
    element.extend(children)
    return element


def serialize_xml(root: Element) -> str:
    ElementTree.indent(root)
    return replace_invalid_characters(ElementTree.tostring(root, encoding="unicode")) + "\n"


def replace_invalid_characters(text: str) -> str:
    return _INVALID_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text)
