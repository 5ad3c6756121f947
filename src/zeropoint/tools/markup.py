"""HTML and SVG as trees, so that text from a file can only ever be text."""

from xml.etree.ElementTree import Element, SubElement


def add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    """Append an element. In attribute names "_" stands for "-", and is dropped at the end."""
    named = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    element = SubElement(parent, tag, named)
    element.text = text
    return element
