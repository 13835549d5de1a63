# For `promtool test rules`. On each instance but `well`, one alert is due. `other` is no providerfs.
rule_files: [../../mount-helpers/kubernetes/chart/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="j",instance="well"}', values: "1x20 0 1x19"}
      - {series: 'providerfs_info{job="j",instance="well"}', values: 1x40}
      - {series: 'providerfs_start_time_seconds{job="j",instance="well"}', values: "1x20 2x20"}
      - {series: 'providerfs_disk_available_bytes{job="j",instance="well"}', values: 9e9x40}
      - {series: 'providerfs_discarded_total{job="j",instance="well"}', values: 0+1x40}
      - {series: 'providerfs_published_total{job="j",instance="well"}', values: 0+1x40}
      - {series: 'providerfs_rewrites_total{job="j",instance="well"}', values: 0+1x40}
      - {series: 'up{job="j",instance="other"}', values: 0x40}
      - {series: 'up{job="j",instance="down"}', values: "1x10 0x30"}
      - {series: 'providerfs_info{job="j",instance="down"}', values: "1x10 stale"}
      - {series: 'providerfs_start_time_seconds{job="j",instance="restarting"}', values: 0+1x40}
      - {series: 'providerfs_disk_available_bytes{job="j",instance="full"}', values: 1e9x40}
      - {series: 'providerfs_discarded_total{job="j",instance="failing"}', values: 0+1x40}
      - {series: 'providerfs_published_total{job="j",instance="failing"}', values: 0x40}
      - {series: 'providerfs_rewrites_total{job="j",instance="failing"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="ProviderfsDown",instance="down"}', value: 1}
          - {labels: '{alertname="ProviderfsRestarting",instance="restarting"}', value: 1}
          - {labels: '{alertname="ProviderfsDiskNearlyFull",instance="full"}', value: 1}
          - {labels: '{alertname="ProviderfsInstallsFailing",instance="failing"}', value: 1}
