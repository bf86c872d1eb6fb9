"""The XML of XMP: reading a property that is a list of words, and adding to one."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_DESCRIPTION, _ITEM, _ABOUT = (f"{{{_RDF}}}{name}" for name in ("Description", "li", "about"))
_LISTS = [f"{{{_RDF}}}{kind}" for kind in ("Bag", "Seq", "Alt")]
_EMPTY = f"""<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_RDF}"/></x:xmpmeta>""".encode()
_DECLARED = re.compile(rb"(\xef\xbb\xbf)?<\?xml ")


class Property(NamedTuple):
    prefix: str
    space: str
    name: str
    kind: str = "Bag"

    @property
    def tag(self) -> str:
        return f"{{{self.space}}}{self.name}"


class Packet:
    """A sidecar's content, or with none a new sidecar. What is not added to keeps its meaning."""

    def __init__(self, content: bytes | None) -> None:
        from lxml import etree

        self._content, parser = content, etree.XMLParser(resolve_entities=False, huge_tree=True)
        try:
            root = etree.fromstring(content or _EMPTY, parser)
        except etree.XMLSyntaxError as error:
            raise ValueError(f"not valid XML: {error.msg}") from error
        self._rdf: Any = next(root.iter(f"{{{_RDF}}}RDF"), None)
        if self._rdf is None or root.getroottree().docinfo.doctype:
            raise ValueError("not XMP, which has an <rdf:RDF> and no <!DOCTYPE>")

    def words(self, of: Property) -> list[str] | None:
        """None if the file did not have the property at all."""
        if (places := self._places.get(of.tag)) is None:
            return None
        words = []
        for place in places:
            if place.tag == _DESCRIPTION:
                words.append(place.get(of.tag))
            else:
                items = [item for bag in place for item in bag.iterchildren(_ITEM)]
                words += map(_value, items or [place])
        return [word for word in map(str.strip, words) if word]

    def add(self, to: Property, words: Sequence[str]) -> None:
        """Put these words after the property's own. It is made if it is not there."""
        bag = self._list(to)
        for word in words:
            previous = bag[-1] if len(bag) else None
            bag.append(item := bag.makeelement(_ITEM))
            item.text = word
            if previous is not None and not (bag.text or "").strip():  # keeps the indentation
                item.tail, previous.tail = previous.tail, bag.text

    def __bytes__(self) -> bytes:
        from lxml import etree

        tree, declared = self._rdf.getroottree(), bool(_DECLARED.match(self._content or _EMPTY))
        if not self._content:
            etree.indent(tree, " ")
        return etree.tostring(tree, encoding="UTF-8", xml_declaration=declared) + b"\n"

    @cached_property
    def _places(self) -> dict[str, list[Any]]:
        """Each property's elements, or the descriptions of which it is an attribute."""
        places: dict[str, list[Any]] = {}
        for description in self._rdf.iterchildren(_DESCRIPTION):
            for name in description.attrib:
                places.setdefault(name, []).append(description)
            for element in description:
                places.setdefault(element.tag, []).append(element)
        return places

    def _list(self, of: Property) -> Any:
        """A lone word that stands in the place of the list becomes its first item."""
        from lxml import etree

        if (element := self._places.get(of.tag, [None])[0]) is None:
            about = self._rdf.xpath("string(*/@rdf:about)", namespaces={"rdf": _RDF})
            spaces = {of.prefix: of.space}  # all descriptions must agree on what they are about
            element = etree.SubElement(self._rdf, _DESCRIPTION, {_ABOUT: about}, spaces)
        if element.tag == _DESCRIPTION:
            holder, element = element, etree.SubElement(element, of.tag)
            element.text = holder.attrib.pop(of.tag, None)
        if (bag := element.find("*")) is None:
            lone, element.text = _value(element).strip(), None
            for comment in element:
                comment.tail = None
            bag = etree.SubElement(element, f"{{{_RDF}}}{of.kind}")
            if lone:
                etree.SubElement(bag, _ITEM).text = lone
        elif bag.tag not in _LISTS:
            raise ValueError(f"its {of.prefix}:{of.name} is not a list of keywords")
        return bag


def _value(item: Any) -> str:
    """A keyword that has qualifiers keeps its text in an rdf:value."""
    if not len(item):
        return item.text or ""
    inner = item.find(f".//{{{_RDF}}}value")
    return "".join((item if inner is None else inner).xpath("text()"))
