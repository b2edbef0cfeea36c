# Alert rules for celery_redislock. docs/operations.md describes the metrics.
groups:
  - name: redislock
    rules:
      - alert: RedisLockLost
        expr: sum by (task) (increase(redislock_losses_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.task }} lost its lock while it ran"
          description: The worker's log gives the reason. Run `celery locks check`.

      - alert: RedisLockUnavailable
        expr: sum(increase(redislock_contentions_total{outcome="unavailable"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Tasks cannot reach the Redis that holds their locks

      # Make the window longer than the task's longest honest run.
      - alert: RedisLockStarved
        expr: >-
          sum by (task) (increase(redislock_contentions_total[1h])) > 0
          unless sum by (task) (increase(redislock_acquisitions_total[1h])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} has been held back for an hour without running"
          description: "`celery locks list` names the holder. Consider max_hold."

      - alert: RedisLockSlowWaits
        expr: >-
          histogram_quantile(0.95, sum by (task, le) (rate(redislock_wait_seconds_bucket[10m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} blocks worker slots while it waits for its lock"
          description: Use a narrower key, or on_locked="queue", which holds no slot.
