from duly.web.app import Route

ROUTES = [Route("/metrics", "duly.telemetry.exporter:build")]
