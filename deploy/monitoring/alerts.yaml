# docs/operations.md is the runbook, with a section per alert.
groups:
  - name: lockusher
    rules:
      # The series of a reason is created by its first error, which increase() alone would miss.
      - record: lockusher:refusals:increase10m
        expr: >-
          (lockusher_refusals_total unless last_over_time(lockusher_refusals_total[1h] offset 10m))
          or increase(lockusher_refusals_total[10m])

      - alert: LockusherDown
        expr: up{job="lockusher"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not respond to scrapes"

      - alert: LockusherZooKeeperUnavailable
        expr: lockusher_zookeeper_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot grant locks: ZooKeeper is unavailable"

      - alert: LockusherRedisUnavailable
        expr: lockusher_redis_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write stock: Redis is unreachable or rejects writes"

      - alert: LockusherStockRolledBack
        expr: lockusher_stock_rolled_back == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} rejects sales: Redis lost acknowledged writes"
          description: >-
            Recount each item and write it with SetStock, or run `lockusher stock accept-rollback` to resume all
            items at their current counts, which may include units that were already sold.

      - alert: LockusherStockLockMismatch
        expr: lockusher_stock_lock_mismatch == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} and another sidecar of the same stock differ in --stock-lock"
          description: >-
            An exclusive holder of an item's lock does not block the writes of every sidecar. Restart the sidecars
            with the same --stock-lock.

      - alert: LockusherSaleLogBacklog
        expr: lockusher_sale_log_backlog / (lockusher_sale_log_limit > 0) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a sale log at {{ $value | humanizePercentage }} of --stock-log-limit"
          description: Sales are rejected at the limit. Restart the consumer that has stopped acknowledging entries.

      - alert: LockusherSessionExpired
        expr: increase(lockusher_zookeeper_sessions_total[10m]) > 0 and lockusher_zookeeper_sessions_total > 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lost its ZooKeeper session and all its leases"

      - alert: LockusherLeasesLost
        expr: increase(lockusher_leases_lost_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has leases that ended without a Release"

      - alert: LockusherLongQueue
        expr: lockusher_waiters > 1000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has over 1,000 lock waiters"

      - alert: LockusherLimitReached
        expr: lockusher:refusals:increase10m{reason="LIMIT_REACHED"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejects requests with LIMIT_REACHED"

      - alert: LockusherOutcomeUnknown
        expr: lockusher:refusals:increase10m{reason="OUTCOME_UNKNOWN"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a stock write with an unknown outcome"

      - alert: LockusherStockCorrupt
        expr: lockusher:refusals:increase10m{reason="STOCK_CORRUPT"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} read a stock counter that is not a valid integer"

      - alert: LockusherZooKeeperDenied
        expr: lockusher:refusals:increase10m{reason="ZOOKEEPER_DENIED"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is denied access by ZooKeeper"

      - alert: LockusherTokensExhausted
        expr: lockusher:refusals:increase10m{reason="TOKENS_EXHAUSTED"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has exhausted its fencing tokens"
