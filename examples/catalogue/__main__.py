"""Sends crowds at the catalogue, on a throwaway Redis, and counts the database's queries."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from decimal import Decimal
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from testbed import RedisServer

PROCESSES, THREADS = 4, 50
READERS = PROCESSES * THREADS
PRODUCTS = range(1, 21)

Read = Callable[[int], dict | None]


def read_on_threads(read: Read, ids: list[int]) -> list[dict | None]:
    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(read, ids))


def play(processes: ProcessPoolExecutor) -> bool:
    from examples.catalogue.shop import product, product_ids, query_product, set_price, sql

    def crowd(read: Read, ids: list[int]) -> tuple[list[dict | None], int]:
        sql("DELETE FROM queries")
        shares = [ids[start::PROCESSES] for start in range(PROCESSES)]
        answers = processes.map(read_on_threads, [read] * PROCESSES, shares)
        return [row for share in answers for row in share], len(sql("SELECT * FROM queries"))

    def compare(title: str, ids: list[int]) -> bool:
        rows, uncached_queries = crowd(query_product, ids)
        cached_rows, queries = crowd(product, ids)
        print(f"{title:<34}{uncached_queries:>9}{queries:>8}", flush=True)
        return rows == cached_rows

    sql("CREATE TABLE queries (product_id)")
    sql("CREATE TABLE products (id INTEGER PRIMARY KEY, name TEXT, price TEXT)")
    for number in PRODUCTS:
        sql("INSERT INTO products VALUES (?, ?, ?)", number, f"Kettle {number}", "19.90")
    product_ids.rebuild(row[0] for row in sql("SELECT id FROM products"))

    print(f"Database queries for {READERS} readers in {PROCESSES} processes\n")
    print(f"{'':<34}{'uncached':>9}{'cached':>8}")
    same = compare("One product, not yet cached", [7] * READERS)
    set_price(7, Decimal("14.90"))
    same &= compare("The same, after a price change", [7] * READERS)
    same &= compare("Ids that do not exist", list(range(1000, 1000 + READERS)))
    product.warm(PRODUCTS)
    same &= compare("All products, after warm()", list(PRODUCTS) * (READERS // len(PRODUCTS)))
    return same


def main() -> None:
    with RedisServer() as redis, TemporaryDirectory() as directory:
        # Celery would prefer a broker that the caller's own environment names.
        for variable in [name for name in os.environ if name.startswith("CELERY_")]:
            del os.environ[variable]
        os.environ.update(REDIS_URL=redis.url, DATABASE=str(Path(directory, "shop.db")))
        with ProcessPoolExecutor(PROCESSES, get_context("fork")) as processes:
            if not play(processes):
                sys.exit("The cache's answers differed from the database's.")
    print("\nEvery reader got the same answer with the cache as without it.")


if __name__ == "__main__":
    main()
