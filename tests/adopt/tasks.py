"""Tasks that take pydantic models, and one for RedBeat."""

from pydantic import BaseModel

from celery_redislock import singleton_task
from tests.support import Journal, make_app

app = make_app()
journal = Journal()


class Order(BaseModel):
    id: str
    cents: int = 100


def run(order):
    journal.record("started", label=order.id, kind=type(order).__name__)
    journal.wait_at_gate(order.id)
    return order


@singleton_task(app=app, pydantic=True)
def by_all_arguments(order: Order) -> Order:
    return run(order)


@singleton_task(app=app, pydantic=True, key="order:{order.id}")
def by_template(order: Order) -> Order:
    return run(order)


@singleton_task(app=app, pydantic=True, key=lambda order: order.id, only_if=lambda o: o.cents)
def by_function(order: Order) -> Order:
    return run(order)


@singleton_task(app=app, name="hourly", once_per=3600)
def hourly():
    journal.record("hourly")
