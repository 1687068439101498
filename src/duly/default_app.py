"""The app of a workspace that has no `workers/` folder: `celery -A duly.default_app worker`."""

from duly.celery.app import App

app = App()
