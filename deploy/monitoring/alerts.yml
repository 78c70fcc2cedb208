# Alert rules for the agent, scraped as the job "giveway", and for the reporter.
groups:
  - name: giveway
    rules:
      - alert: GivewayDown
        expr: up{job="giveway"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "giveway does not answer on {{ $labels.instance }}"
          description: "Only cpu.idle and the idle IO priority hold batch back. See `systemctl status giveway`."
      - alert: GivewayFallback
        expr: giveway_mode{mode="fallback"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "giveway's scheduler is not loaded on {{ $labels.instance }}"
          description: "Only cpu.idle holds batch back. `giveway status` says why."
      - alert: GivewaySchedulerEjected
        expr: increase(giveway_scheduler_ejections_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The kernel has ejected giveway's scheduler on {{ $labels.instance }}"
          description: "The agent loads it again. `giveway status` has the kernel's reason."
      - alert: GivewayServiceWaitsBehindBatch
        expr: >-
          rate(giveway_runq_behind_batch_seconds_total[5m]) > 0.05
          and on (instance, cgroup) giveway_cgroup_info{class="latency"}
          unless on (instance) giveway_mode{mode="observe"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cgroup }} waits behind batch on {{ $labels.instance }}"
          description: "Its tasks lose over 50 ms a second to batch. `giveway trace` shows behind whom."
      # It replaces CPUThrottlingHigh and other rules on cpu.stat, which counts nothing under sched_ext.
      - alert: GivewayCpuThrottlingHigh
        expr: >-
          rate(giveway_cpu_throttled_periods_total[5m]) / rate(giveway_cpu_periods_total[5m]) > 0.25
          unless on (instance, cgroup) giveway_cgroup_info{class="batch"}
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.cgroup }} is often out of CPU quota on {{ $labels.instance }}"
          description: "It meets its cpu.max in {{ $value | humanizePercentage }} of its periods. Raise its limit."
      - alert: GivewayEvictsOften
        expr: >-
          increase(giveway_controller_decisions_total{action="request_eviction"}[1h]) > 10
          unless on (instance) giveway_dry_run == 1
        labels: {severity: warning}
        annotations:
          summary: "giveway evicts often on {{ $labels.instance }}"
          description: "Batch work is being wasted. `giveway explain` gives each reason."
      - alert: GivewayFileSystemInReserve
        expr: giveway_filesystem_available_bytes < giveway_filesystem_reserve_bytes
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.mountpoint }} is nearly full on {{ $labels.instance }}"
          description: "giveway stops batch from writing, but never deletes a file."
      - alert: GivewayCannotAct
        expr: giveway_controller_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A change of giveway's fails on {{ $labels.instance }}"
          description: "`giveway explain` lists the problems."
      - alert: GivewayConfigRefused
        expr: giveway_config_last_reload_successful == 0 or giveway_cluster_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "giveway runs on an old config on {{ $labels.instance }}"
          description: "The status names the mistake. An agent would not start with this file."
      - alert: GivewayFleetDegraded
        expr: giveway_cluster_degraded == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No node takes new batch work"
          description: "Services suffer on many nodes at once. See `giveway-cluster status`."
      - alert: GivewayNoReporterLeads
        expr: >-
          max by (job) (max_over_time(giveway_cluster_leader[1d]))
          unless max by (job) (giveway_cluster_leader) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No reporter leads in {{ $labels.job }}"
          description: "Nodes still protect themselves, but what they advertise no longer follows their load."
      - alert: GivewayNodesSilent
        expr: giveway_cluster_nodes{state="Stale"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nodes of the pool {{ $labels.pool }} have stopped reporting"
          description: "They get no new batch work. `giveway-cluster status` names them."
