"""The application: a database, and one cached function over it."""

import os
import sqlite3
import time
from contextlib import closing
from decimal import Decimal

from celery import Celery

from celery_redislock import BloomFilter, cached

QUERY_SECONDS = 0.05

app = Celery("catalogue", broker=os.environ["REDIS_URL"])
product_ids = BloomFilter("product-ids", capacity=10_000, error_rate=0.001, app=app)


def sql(statement: str, *values: object) -> list[tuple]:
    with closing(sqlite3.connect(os.environ["DATABASE"], timeout=60)) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        return database.execute(statement, values).fetchall()


def query_product(product_id: int) -> dict | None:
    sql("INSERT INTO queries VALUES (?)", product_id)  # The demo counts these.
    time.sleep(QUERY_SECONDS)
    rows = sql("SELECT name, price FROM products WHERE id = ?", product_id)
    return {"name": rows[0][0], "price": Decimal(rows[0][1])} if rows else None


@cached(key="product:{product_id}", ttl=3600, stale_ttl=600, bloom=product_ids, app=app)
def product(product_id: int) -> dict | None:
    return query_product(product_id)


def set_price(product_id: int, price: Decimal) -> None:
    sql("UPDATE products SET price = ? WHERE id = ?", str(price), product_id)
    product.evict(product_id)
