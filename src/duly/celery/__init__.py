"""Where duly meets Celery: steps and flows as tasks, the result backend, and the worker."""
