from duly.web.app import Route

ROUTES = [
    Route("/healthz", "duly.web.health:build", exposed=True),
    Route("/", "duly.web.dashboard.app:build"),
]
