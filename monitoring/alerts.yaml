# Prometheus rules for any controller that uses kubeshard, for the workload controllers, and for the patched API server.
# They expect the label "namespace" on each replica's metrics. docs/troubleshooting.md says what to do about each.
groups:
- name: kubeshard-groups
  rules:
  - alert: KubeshardRangesUnowned
    # A replica that is cut off reports a gap that the others do not see, so all must agree. One that
    # restarts counts from zero again, so the longest time counts. A takeover needs one Lease duration.
    expr: |
      max by (namespace, shard_group) (kubeshard_unowned_seconds) > 60
      and min by (namespace, shard_group) (kubeshard_unowned_ratio) > 0
    for: 30s
    labels: {severity: critical}
    annotations:
      summary: Some objects of {{ $labels.shard_group }} have no worker.
      command: kubectl shard status {{ $labels.shard_group }} -n {{ $labels.namespace }}
  - alert: KubeshardNoRoom
    expr: max by (namespace, shard_group) (kubeshard_no_room_ratio) > 0
    for: 1m
    labels: {severity: critical}
    annotations:
      summary: No replica of {{ $labels.shard_group }} has room for some objects. Add replicas or memory.
      command: kubectl shard status {{ $labels.shard_group }} -n {{ $labels.namespace }}
  - alert: KubeshardNobodyWorking
    # This holds when the replicas are gone, or have all lost the API server, and so can report no gap.
    expr: |
      count by (namespace, shard_group) (max_over_time(kubeshard_owned_ratio[6h]))
      unless sum by (namespace, shard_group) (kubeshard_owned_ratio) > 0
    for: 2m
    labels: {severity: critical}
    annotations:
      summary: No replica of {{ $labels.shard_group }} is working.
      command: kubectl shard status {{ $labels.shard_group }} -n {{ $labels.namespace }}
  - alert: KubeshardReplicaNotReady
    expr: count by (namespace, shard_group) (kubeshard_replica_ready == 0)
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value }} of the replicas of {{ $labels.shard_group }} cannot work."
      command: kubectl shard status {{ $labels.shard_group }} -n {{ $labels.namespace }}
  - alert: KubeshardHandoffsKeepHappening
    # A rolling update moves each range about once. Here each replica gains ranges every minute, for half an hour.
    expr: avg by (namespace, shard_group) (increase(kubeshard_handoff_seconds_count[10m])) > 10
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: The ranges of {{ $labels.shard_group }} keep moving.
      command: kubectl events -n {{ $labels.namespace }} --for lease/{{ $labels.shard_group }}.plan
  - alert: KubeshardWorkPilingUp
    expr: max by (namespace, shard_group) (min_over_time(kubeshard_waiting_requests[15m])) > 100
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: A replica of {{ $labels.shard_group }} does not keep up with its work.
      command: kubectl shard status {{ $labels.shard_group }} -n {{ $labels.namespace }} -o wide
  - alert: KubeshardCannotForward
    expr: sum by (namespace, shard_group) (kubeshard_unforwarded_requests) > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value }} requests of {{ $labels.shard_group }} cannot be passed to their owners."
      command: kubectl events -n {{ $labels.namespace }} --for lease/{{ $labels.shard_group }}.plan
- name: kubeshard-workloads
  rules:
  - alert: KubeshardRivalController
    expr: sum by (namespace) (increase(kubeshard_rival_writes_total[10m])) > 0
    labels: {severity: critical}
    annotations:
      summary: A kube-controller-manager runs the workload controllers too, so workloads have two owners.
      command: kubectl logs -n {{ $labels.namespace }} -l app=kubeshard-controller-manager
- name: kubeshard-server
  rules:
  - alert: KubeshardServerScanning
    expr: sum by (group, resource) (rate(apiserver_shard_reads_total{source!="index"}[10m])) > 1
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: Each sharded read of {{ $labels.resource }} costs the API server the whole collection.
      command: kubectl shard check {{ $labels.resource }}
