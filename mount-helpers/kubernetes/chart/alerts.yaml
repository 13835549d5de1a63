# Alert rules for Prometheus. With `metrics.alerts`, the chart makes a PrometheusRule of them.
groups:
  - name: providerfs
    rules:
      - alert: ProviderfsDown
        # A target is a providerfs if it has answered as one in the last day.
        expr: up == 0 and on (job, instance) last_over_time(providerfs_info[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: providerfs on {{ $labels.instance }} does not answer.
          description: Its clients may be waiting or failing. Read its log, and run `providerfs status` there.
      - alert: ProviderfsRestarting
        expr: changes(providerfs_start_time_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The server on {{ $labels.instance }} has restarted {{ $value }} times in 30 minutes.
          description: Its log has the cause. A memory limit is a common one.
      - alert: ProviderfsDiskNearlyFull
        # The largest providers take over a gigabyte.
        expr: providerfs_disk_available_bytes < 2 * 1024 ^ 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The store on {{ $labels.instance }} has {{ $value | humanize1024 }}B left on its disk.
          description: Installs will fail when it is full. Lower --max-size or --min-idle, or free some space.
      - alert: ProviderfsInstallsFailing
        expr: increase(providerfs_discarded_total[30m]) > 5 and increase(providerfs_discarded_total[30m]) > increase(providerfs_published_total[30m]) + increase(providerfs_rewrites_total[30m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Most installs on {{ $labels.instance }} fail or are cut short.
          description: Run `providerfs status` there, which shows the latest refusals.
