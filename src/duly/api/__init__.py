"""The HTTP API and the MCP server: one set of operations, for other programs and for agents.

Each operation is one typed function in operations/. Its route (http.py), its OpenAPI entry
(openapi.py) and its MCP tool (mcp_server.py) are made from that function's signature. An agent's
change to a job is a run, with an approval and a step that applies it (proposals.py).
"""
