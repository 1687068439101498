"""On a run's page: the state of its delivery, and of each channel."""

from functools import partial

from duly.delivery.progress import delivery_of
from duly.web.dashboard import PageRequest, Panel


def _panel(template: str, request: PageRequest) -> str | None:
    delivery = delivery_of(request.run)
    return request.render(template, delivery=delivery) if delivery.channels else None


PANELS = [
    Panel("run stats", "Delivery", partial(_panel, "delivery_state"), 10),
    Panel("run", "", partial(_panel, "delivery"), 20),
]
