# For `promtool test rules`. Host a is in trouble, and host b does the same while it only observes.
# The reporter dies after three minutes.
rule_files: [../deploy/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'giveway_runq_behind_batch_seconds_total{instance="a",cgroup="/web"}', values: 0+6x30}
      - {series: 'giveway_runq_behind_batch_seconds_total{instance="a",cgroup="/etl"}', values: 0+600x30}
      - {series: 'giveway_runq_behind_batch_seconds_total{instance="b",cgroup="/web"}', values: 0+6x30}
      - {series: 'giveway_cgroup_info{instance="a",cgroup="/web",class="latency"}', values: 1x30}
      - {series: 'giveway_cgroup_info{instance="a",cgroup="/etl",class="batch"}', values: 1x30}
      - {series: 'giveway_cgroup_info{instance="b",cgroup="/web",class="latency"}', values: 1x30}
      - {series: 'giveway_cpu_periods_total{instance="a",cgroup="/web"}', values: 0+600x30}
      - {series: 'giveway_cpu_periods_total{instance="a",cgroup="/etl"}', values: 0+600x30}
      - {series: 'giveway_cpu_periods_total{instance="b",cgroup="/web"}', values: 0+600x30}
      - {series: 'giveway_cpu_throttled_periods_total{instance="a",cgroup="/web"}', values: 0+160x30}
      - {series: 'giveway_cpu_throttled_periods_total{instance="a",cgroup="/etl"}', values: 0+600x30}
      - {series: 'giveway_cpu_throttled_periods_total{instance="b",cgroup="/web"}', values: 0+140x30}
      - {series: 'giveway_mode{instance="a",mode="observe"}', values: 0x30}
      - {series: 'giveway_mode{instance="b",mode="observe"}', values: 1x30}
      - {series: 'giveway_controller_decisions_total{instance="a",action="request_eviction"}', values: 0+1x30}
      - {series: 'giveway_controller_decisions_total{instance="b",action="request_eviction"}', values: 0+1x30}
      - {series: 'giveway_dry_run{instance="a"}', values: 0x30}
      - {series: 'giveway_dry_run{instance="b"}', values: 1x30}
      - {series: 'giveway_cluster_leader{job="reporter"}', values: 1x3}
    promql_expr_test:
      - expr: count by (alertname, instance, cgroup) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GivewayServiceWaitsBehindBatch",instance="a",cgroup="/web"}', value: 1}
          - {labels: '{alertname="GivewayCpuThrottlingHigh",instance="a",cgroup="/web"}', value: 1}
          - {labels: '{alertname="GivewayEvictsOften",instance="a"}', value: 1}
          - {labels: '{alertname="GivewayNoReporterLeads"}', value: 1}
