"""A step as people write them: it waits for a query, logs a line, and passes on a model of 2 kB."""

import logging
import time
from datetime import UTC, datetime

from pydantic import BaseModel

logger = logging.getLogger("shop")


class Line(BaseModel):
    product: str
    title: str
    count: int
    price: float


class Order(BaseModel):
    id: int
    placed: datetime
    lines: list[Line]
    wait: float
    handled: int = 0


def new_order(number: int, wait: float) -> Order:
    lines = [
        Line(
            product=f"p-{number}-{n}", title="A kettle of brushed steel, 1.7 l", count=n, price=19.9
        )
        for n in range(22)
    ]
    return Order(id=number, placed=datetime.now(UTC), lines=lines, wait=wait)


def handle(order: Order) -> Order:
    time.sleep(order.wait)
    logger.warning("Order %d has been handled.", order.id)  # a level that every peer keeps
    return order.model_copy(update={"handled": order.handled + 1})
