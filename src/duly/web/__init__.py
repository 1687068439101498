"""The web process: the plug-ins' routes, a health check and the dashboard, on one port."""
