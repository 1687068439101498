"""Lays a run's graph out from left to right: chains in a line, and branches one above another."""

from dataclasses import dataclass, field

from duly.operations.formatting import one_line, short_name
from duly.operations.views import StepView

_ROW, _GAP, _LETTER = 54, 28, 7.7  # in pixels
_MOST = 60  # boxes


@dataclass
class Box:
    row: StepView
    title: str
    x: float
    y: float
    width: float


@dataclass
class _Node:
    row: StepView
    branches: list[list["_Node"]] = field(default_factory=list)


class Diagram:
    """An each is one box, however many items it has."""

    def __init__(self, rows: list[StepView]) -> None:
        self.boxes: list[Box] = []
        self.edges: list[str] = []
        chain, self.whole = _tree(rows)
        self.height = _height(chain) * _ROW
        self.width = self._chain(chain, 2, self.height / 2, [])[0] - _GAP + 2

    def _chain(
        self, chain: list[_Node], x: float, y: float, sources: list[Box]
    ) -> tuple[float, list[Box]]:
        """Place a chain along `y`. Return where the next node goes, and the boxes that lead to it."""
        for node in chain:
            if node.row.kind != "group" or not node.branches:
                x, sources = self._box(node.row, x, y, sources)
            if node.branches:
                top, ends = y - _height([node]) * _ROW / 2, []
                for branch in node.branches:
                    height = _height(branch) * _ROW
                    ends.append(self._chain(branch, x, top + height / 2, sources))
                    top += height
                x, sources = max(end for end, _ in ends), [box for _, last in ends for box in last]
        return x, sources

    def _box(
        self, row: StepView, x: float, y: float, sources: list[Box]
    ) -> tuple[float, list[Box]]:
        title = one_line(short_name(row.name), 26)
        box = Box(
            row, title, x, y, max(104, round(42 + _LETTER * len(title))) + 36 * bool(row.items)
        )
        self.boxes.append(box)
        bend = x - _GAP / 2
        for source in sources if row.depth or not row.opens else ():  # no edge leads to a cleanup
            start = f"M{source.x + source.width} {source.y}H{x - _GAP}"
            self.edges.append(f"{start}C{bend} {source.y} {bend} {y} {x} {y}")
        return x + box.width + _GAP, [box]


def _tree(rows: list[StepView]) -> tuple[list[_Node], bool]:
    """Nest an outline's rows. Also return whether all of them fit."""
    chains: list[list[_Node]] = [[]]  # the chain that is being filled, at each depth
    count = 0
    for row in rows:
        owner = chains[row.depth - 1][-1] if 0 < row.depth <= len(chains) else None
        if row.depth and (not owner or owner.row.kind == "each"):
            del chains[row.depth :]
            continue
        if (count := count + 1) > _MOST:
            return chains[0], False
        if owner and (row.opens or row.depth == len(chains)):
            owner.branches.append([])
            chains[row.depth :] = [owner.branches[-1]]
        del chains[row.depth + 1 :]
        chains[-1].append(_Node(row))
    return chains[0], True


def _height(chain: list[_Node]) -> int:
    return max((sum(map(_height, node.branches)) or 1 for node in chain), default=1)
