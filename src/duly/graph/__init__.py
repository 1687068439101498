"""A flow as plain data: its nodes, the values that pass between them, and whether they fit."""

from duly.graph.nodes import Chain, Graph, Node

__all__ = ["Chain", "Graph", "Node"]
