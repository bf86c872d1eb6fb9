"""The keywords of an XMP sidecar, which are its ``dc:subject``."""

import re
from collections.abc import Sequence
from typing import Any

_RDF, _DC = "http://www.w3.org/1999/02/22-rdf-syntax-ns#", "http://purl.org/dc/elements/1.1/"
_SUBJECT, _ABOUT = f"{{{_DC}}}subject", f"{{{_RDF}}}about"
_EMPTY = f"""<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_RDF}"/></x:xmpmeta>""".encode()
_DECLARED = re.compile(rb"(\xef\xbb\xbf)?<\?xml ")


def keywords(content: bytes) -> list[str] | None:
    """None if the file does not have the property at all."""
    lists = []
    for description in _rdf(content).iterfind(f"{{{_RDF}}}Description"):
        if _SUBJECT in description.attrib:
            lists.append([description.get(_SUBJECT)])
        for subject in description.iterfind(_SUBJECT):
            items = subject.findall(f"*/{{{_RDF}}}li") or [subject]
            lists.append([_value(item) for item in items])
    return [word.strip() for words in lists for word in words if word.strip()] if lists else None


def with_keywords(content: bytes | None, new: Sequence[str]) -> bytes:
    """The file with these keywords after its own. Nothing else in it changes its meaning."""
    from lxml import etree

    rdf = _rdf(content or _EMPTY)
    bag = _bag(rdf)
    for word in new:
        previous = bag[-1] if len(bag) else None
        item = etree.SubElement(bag, f"{{{_RDF}}}li")
        item.text = word
        if previous is not None and not (bag.text or "").strip():  # keeps the file's indentation
            item.tail, previous.tail = previous.tail, bag.text
    if not content:
        etree.indent(rdf.getroottree(), " ")
    declared = bool(_DECLARED.match(content or _EMPTY))
    return etree.tostring(rdf.getroottree(), encoding="UTF-8", xml_declaration=declared) + b"\n"


def _rdf(content: bytes) -> Any:
    from lxml import etree

    try:
        root = etree.fromstring(content, etree.XMLParser(resolve_entities=False, huge_tree=True))
    except etree.XMLSyntaxError as error:
        raise ValueError(f"not valid XML: {error.msg}") from error
    rdf = next(root.iter(f"{{{_RDF}}}RDF"), None)
    if rdf is None or root.getroottree().docinfo.doctype:
        raise ValueError("not XMP, which has an <rdf:RDF> and no <!DOCTYPE>")
    return rdf


def _value(item: Any) -> str:
    """A keyword that has qualifiers keeps its text in an rdf:value."""
    inner = item.find(f".//{{{_RDF}}}value")
    return "".join((item if inner is None else inner).xpath("text()"))


def _bag(rdf: Any) -> Any:
    """The list of keywords. It is made if there is none, or only a lone word in its place."""
    from lxml import etree

    descriptions = rdf.findall(f"{{{_RDF}}}Description")
    holders = (d for d in descriptions if _SUBJECT in d.attrib or d.find(_SUBJECT) is not None)
    if (holder := next(holders, None)) is None:
        about = descriptions[0].get(_ABOUT, "") if descriptions else ""  # all must agree on it
        holder = etree.SubElement(rdf, f"{{{_RDF}}}Description", {_ABOUT: about}, {"dc": _DC})
    if (subject := holder.find(_SUBJECT)) is None:
        subject = etree.SubElement(holder, _SUBJECT)
        subject.text = holder.attrib.pop(_SUBJECT, None)
    if (bag := subject.find("*")) is None:
        lone, subject.text = (subject.text or "").strip(), None
        bag = etree.SubElement(subject, f"{{{_RDF}}}Bag")
        if lone:
            etree.SubElement(bag, f"{{{_RDF}}}li").text = lone
    elif bag.tag not in (f"{{{_RDF}}}{kind}" for kind in ("Bag", "Seq", "Alt")):
        raise ValueError("its dc:subject is not a list of keywords")
    return bag
