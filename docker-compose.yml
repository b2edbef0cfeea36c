# Two workers and two beats share one periodic refresh: `docker compose up --build`.
name: celery-redislock-demo

x-node: &node
  build:
    context: .
    dockerfile: examples/periodic_refresh/Dockerfile
  depends_on:
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *node
  command: celery -A examples.periodic_refresh.tasks worker --concurrency=2 --loglevel=INFO

x-beat: &beat
  <<: *node
  command: celery -A examples.periodic_refresh.tasks beat --schedule=/tmp/schedule --loglevel=INFO

x-environment: &environment
  REDIS_URL: redis://redis:6379/0

services:
  redis:
    image: redis:8-alpine
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 1s
      retries: 30

  worker-1:
    <<: *worker
    environment: {<<: *environment, NODE_NAME: worker-1}

  worker-2:
    <<: *worker
    environment: {<<: *environment, NODE_NAME: worker-2}

  beat-1:
    <<: *beat
    environment: {<<: *environment, NODE_NAME: beat-1}

  beat-2:
    <<: *beat
    environment: {<<: *environment, NODE_NAME: beat-2}
