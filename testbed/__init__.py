"""Throwaway servers and workers on loopback, for the tests, the demo and the benchmarks.

Each is a context manager, and none outlives the process that started it.
"""

from testbed.celery_processes import Beat, Worker
from testbed.cluster import Cluster
from testbed.process import Process
from testbed.programs import find_redis_server, redis_8_server, valkey_server
from testbed.proxy import FaultyProxy
from testbed.rabbitmq import RabbitMQ
from testbed.redis_server import RedisServer
from testbed.sentinel import SentinelSet
from testbed.waiting import wait_until

__all__ = [
    "Beat",
    "Cluster",
    "FaultyProxy",
    "Process",
    "RabbitMQ",
    "RedisServer",
    "SentinelSet",
    "Worker",
    "find_redis_server",
    "redis_8_server",
    "valkey_server",
    "wait_until",
]
