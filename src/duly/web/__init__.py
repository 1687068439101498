"""The web process: webhooks, probes and the dashboard, on one port."""
