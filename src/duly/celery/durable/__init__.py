"""`adopt(app, durable=True)`. Celery's own code runs the canvas, and each message is a run."""
