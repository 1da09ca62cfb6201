# promtool test rules alerts.test.yaml. Samples are a minute apart; a check with no samples expects no alert.
rule_files: [alerts.yaml]

tests:
  - name: no alert fires for a first session and routine errors
    interval: 1m
    input_series:
      - series: 'up{job="lockusher"}'
        values: 1x20
      - series: 'up{job="other"}'
        values: 0+0x20
      - series: 'lockusher_zookeeper_ready'
        values: 0 1x20
      - series: 'lockusher_redis_ready'
        values: 0 1x20
      - series: 'lockusher_zookeeper_sessions_total'
        values: 0 1x20
      - series: 'lockusher_leases_lost_total'
        values: 0+0x20
      - series: 'lockusher_waiters'
        values: 1000x20
      - series: 'lockusher_stock_rolled_back'
        values: 0+0x20
      - series: 'lockusher_stock_lock_mismatch'
        values: 0+0x20
      - series: 'lockusher_refusals_total{reason="LOCK_BUSY"}'
        values: 0+50x20
      - series: 'lockusher_refusals_total{reason="INSUFFICIENT_STOCK"}'
        values: 0+50x20
      - series: 'lockusher_refusals_total{reason="LIMIT_REACHED"}'
        values: 0+0x20
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 0m
      - expr: *firing
        eval_time: 8m

  - name: outage and queue alerts fire after their duration, and resolve
    interval: 1m
    input_series:
      - series: 'up{job="lockusher"}'
        values: 1 0+0x7 1
      - series: 'lockusher_zookeeper_ready'
        values: 1 0+0x7 1
      - series: 'lockusher_redis_ready'
        values: 1 0+0x7 1
      - series: 'lockusher_waiters'
        values: 0 1001x7 0
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="LockusherZooKeeperUnavailable"}', value: 1}
          - {labels: '{alertname="LockusherRedisUnavailable"}', value: 1}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="LockusherDown"}', value: 1}
          - {labels: '{alertname="LockusherZooKeeperUnavailable"}', value: 1}
          - {labels: '{alertname="LockusherRedisUnavailable"}', value: 1}
          - {labels: '{alertname="LockusherLongQueue"}', value: 1}
      - expr: *firing
        eval_time: 9m

  - name: a rollback fires immediately, a --stock-lock mismatch after 2 minutes, and both resolve
    interval: 1m
    input_series:
      - series: 'lockusher_stock_rolled_back'
        values: 0 1x4 0
      - series: 'lockusher_stock_lock_mismatch'
        values: 0 1x4 0
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1m
        exp_samples:
          - {labels: 'ALERTS{alertname="LockusherStockRolledBack", alertstate="firing", severity="critical"}', value: 1}
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="LockusherStockRolledBack"}', value: 1}
          - {labels: '{alertname="LockusherStockLockMismatch"}', value: 1}
      - expr: *firing
        eval_time: 6m

  - name: the sale log's backlog fires at 80% of the limit, and resolves
    interval: 1m
    input_series:
      - series: 'lockusher_sale_log_backlog'
        values: 799 800 10
      - series: 'lockusher_sale_log_limit'
        values: 1000x2
    promql_expr_test:
      - expr: *firing
        eval_time: 0m
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="LockusherSaleLogBacklog"}', value: 1}
      - expr: *firing
        eval_time: 2m

  - name: one lost session or lease fires an alert, which resolves
    interval: 1m
    input_series:
      - series: 'lockusher_zookeeper_sessions_total'
        values: 1 1 2x20
      - series: 'lockusher_leases_lost_total'
        values: 0 0 1x20
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="LockusherSessionExpired"}', value: 1}
          - {labels: '{alertname="LockusherLeasesLost"}', value: 1}
      - expr: *firing
        eval_time: 13m

  - name: a severe error fires an alert at its first and second occurrence
    interval: 1m
    input_series:
      - series: 'lockusher_refusals_total{reason="LIMIT_REACHED"}'
        values: _ _ 1x17 2x5
      - series: 'lockusher_refusals_total{reason="OUTCOME_UNKNOWN"}'
        values: _ _ 1x17 2x5
      - series: 'lockusher_refusals_total{reason="STOCK_CORRUPT"}'
        values: _ _ 1x17 2x5
      - series: 'lockusher_refusals_total{reason="ZOOKEEPER_DENIED"}'
        values: _ _ 1x17 2x5
      - series: 'lockusher_refusals_total{reason="TOKENS_EXHAUSTED"}'
        values: _ _ 1x17 2x5
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="LockusherLimitReached"}', value: 1}
          - {labels: '{alertname="LockusherOutcomeUnknown"}', value: 1}
          - {labels: '{alertname="LockusherStockCorrupt"}', value: 1}
          - {labels: '{alertname="LockusherZooKeeperDenied"}', value: 1}
          - {labels: '{alertname="LockusherTokensExhausted"}', value: 1}
      - expr: *firing
        eval_time: 15m
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="LockusherLimitReached"}', value: 1}
          - {labels: '{alertname="LockusherOutcomeUnknown"}', value: 1}
          - {labels: '{alertname="LockusherStockCorrupt"}', value: 1}
          - {labels: '{alertname="LockusherZooKeeperDenied"}', value: 1}
          - {labels: '{alertname="LockusherTokensExhausted"}', value: 1}
