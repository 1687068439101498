"""Prometheus metrics, Sentry and OpenTelemetry."""
