"""The directive that draws and lists a host's transitions, from the policy's table."""

from collections.abc import Iterator

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from nova_uniserver.policy.lifecycle import TRANSITIONS, State


class Lifecycle(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        return self.parse_text_to_nodes("\n".join([*_drawing(), "", *_table()]))


def _name(state: State | None) -> str:
    return state.title() if state else "start"


def _drawing() -> Iterator[str]:
    causes: dict[tuple[str, str], list[str]] = {}
    for row in TRANSITIONS:
        for source in row.sources:
            edge = causes.setdefault((_name(source), _name(row.target)), [])
            edge.append(row.cause.replace("_", " "))
    yield ".. digraph:: lifecycle"
    yield "   :alt: The states of a host, and the causes that the table below lists"
    yield ""
    yield "   node [shape=box, style=rounded, fontname=sans]; start [shape=plain];"
    yield "   edge [fontname=sans, fontsize=10];"
    for (tail, head), names in causes.items():
        label = r"\l".join(f" {each} " for each in names)
        yield rf'   {tail} -> {head} [label="{label}\l"];'


def _table() -> Iterator[str]:
    yield from (".. list-table::", "   :header-rows: 1", "")
    rows = [
        (", ".join(map(_name, row.sources)), _name(row.target), row.when)
        for row in TRANSITIONS
    ]
    for sources, target, when in [("From", "To", "Because"), *rows]:
        yield from (f"   * - {sources}", f"     - {target}", f"     - {when}")


def setup(app: Sphinx) -> None:
    app.add_directive("lifecycle", Lifecycle)
