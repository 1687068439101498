-- Let go of graphs that a run no longer uses, if they may be too many for the script that changed it.
--
-- request: graphs, and token, made by the caller, so that a resent request does nothing

if call('SET', 'duly:receipt:' .. request.token, 1, 'NX', 'EX', 600) then
  for _, graph in ipairs(request.graphs) do use_graph(graph, -1) end
end
return cjson.encode({})
