# Alert rules for tpuctl services that Prometheus scrapes as the job `tpuctl`.
groups:
  - name: tpuctl
    rules:
      - alert: ControllerDown
        expr: up{job="tpuctl"} == 0 or time() - tpuctl_service_loop_timestamp_seconds > 120
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The loop of {{ $labels.instance }} does not answer.
          description: Its replicas delete themselves when their lease ends. `tpuctl up NAME` repairs it.
      - alert: NoReplicaServes
        expr: tpuctl_service_replicas{state="ready"} == 0 and ignoring (state) tpuctl_service_replicas_target > 0
        for: 15m # a cold start takes minutes
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no ready replica."
          description: "`tpuctl status NAME` says why."
      - alert: ShortOfReplicas
        expr: tpuctl_service_replicas{state="ready"} < ignoring (state) tpuctl_service_replicas_target
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has fewer replicas than it wants."
          description: Add zones, or a second kind of capacity, to its recipe.
      - alert: StoppedBuying
        expr: tpuctl_service_halted == 1
        labels: {severity: critical}
        annotations:
          summary: The replicas of {{ $labels.instance }} keep failing, so it buys no more.
          description: Read `tpuctl logs NAME --replica failed`. `tpuctl up NAME` tries again.
      - alert: UpdateFailed
        expr: tpuctl_service_update_failed == 1
        labels: {severity: warning}
        annotations:
          summary: The last update of {{ $labels.instance }} has failed, and the revision before it serves on.
      - alert: LoadAboveMax
        expr: tpuctl_service_requests_under_way > tpuctl_service_replicas_max * tpuctl_service_concurrency
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} needs more replicas than service.replicas.max allows."
      - alert: ManyErrors
        expr: >-
          sum without (status) (rate(tpuctl_service_responses_total{status="5xx"}[5m]))
          > 0.05 * sum without (status) (rate(tpuctl_service_responses_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the answers of {{ $labels.instance }} are errors.
      - alert: ReplicasCrash
        expr: increase(tpuctl_service_events_total{event="crashed"}[1h]) >= 2
        labels: {severity: warning}
        annotations:
          summary: Replicas of {{ $labels.instance }} have crashed more than once in an hour.
      - alert: CertificateEndsSoon
        expr: tpuctl_service_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: The certificate of {{ $labels.instance }} ends within two weeks.
