# `make test-alerts` runs these. A case with no exp_alerts expects silence.
rule_files: [alerts.yaml]
tests:
- name: a takeover is silent, and so is a gap that only one replica sees; a lasting gap is not, though a replica restarts
  interval: 1m
  input_series:
  - {series: 'kubeshard_unowned_seconds{namespace="shop", shard_group="bundles", pod="a"}', values: 0 17 0 60 120 180 240 300}
  - {series: 'kubeshard_unowned_ratio{namespace="shop", shard_group="bundles", pod="a"}', values: 0 0.5 0 1 1 1 1 1}
  - {series: 'kubeshard_unowned_seconds{namespace="shop", shard_group="bundles", pod="b"}', values: 0 16 0 0 0 0 50 10}
  - {series: 'kubeshard_unowned_ratio{namespace="shop", shard_group="bundles", pod="b"}', values: 0 0.5 0 0 0 0 0.5 1}
  alert_rule_test:
  - {alertname: KubeshardRangesUnowned, eval_time: 1m}
  - {alertname: KubeshardRangesUnowned, eval_time: 5m}
  - alertname: KubeshardRangesUnowned
    eval_time: 7m
    exp_alerts:
    - exp_labels: {severity: critical, namespace: shop, shard_group: bundles}
      exp_annotations:
        summary: Some objects of bundles have no worker.
        command: kubectl shard status bundles -n shop

- name: one namespace has no room for a moment, and then for good
  interval: 30s
  input_series:
  - {series: 'kubeshard_no_room_ratio{namespace="shop", shard_group="bundles", pod="a"}', values: 0 5e-20 0 5e-20x4}
  alert_rule_test:
  - {alertname: KubeshardNoRoom, eval_time: 2m}
  - alertname: KubeshardNoRoom
    eval_time: 3m
    exp_alerts:
    - exp_labels: {severity: critical, namespace: shop, shard_group: bundles}
      exp_annotations:
        summary: No replica of bundles has room for some objects. Add replicas or memory.
        command: kubectl shard status bundles -n shop

- name: the last replica disappears
  interval: 1m
  input_series:
  - {series: 'kubeshard_owned_ratio{namespace="shop", shard_group="bundles", pod="a"}', values: 0.5x4 stale}
  - {series: 'kubeshard_owned_ratio{namespace="shop", shard_group="bundles", pod="b"}', values: 0.5x4 1x4 stale}
  - {series: 'kubeshard_owned_ratio{namespace="shop", shard_group="other", pod="c"}', values: 1x20}
  alert_rule_test:
  - {alertname: KubeshardNobodyWorking, eval_time: 9m}
  - {alertname: KubeshardNobodyWorking, eval_time: 11m}
  - alertname: KubeshardNobodyWorking
    eval_time: 13m
    exp_alerts:
    - exp_labels: {severity: critical, namespace: shop, shard_group: bundles}
      exp_annotations:
        summary: No replica of bundles is working.
        command: kubectl shard status bundles -n shop

- name: all replicas run, and own nothing
  interval: 1m
  input_series:
  - {series: 'kubeshard_owned_ratio{namespace="shop", shard_group="bundles", pod="a"}', values: 0.5x2 0x9}
  - {series: 'kubeshard_owned_ratio{namespace="shop", shard_group="bundles", pod="b"}', values: 0.5x2 0x9}
  alert_rule_test:
  - {alertname: KubeshardNobodyWorking, eval_time: 4m}
  - alertname: KubeshardNobodyWorking
    eval_time: 6m
    exp_alerts:
    - exp_labels: {severity: critical, namespace: shop, shard_group: bundles}
      exp_annotations:
        summary: No replica of bundles is working.
        command: kubectl shard status bundles -n shop

- name: a slow start is silent; a replica that stays unable is not
  interval: 1m
  input_series:
  - {series: 'kubeshard_replica_ready{namespace="shop", shard_group="bundles", pod="a"}', values: 0x3 1x26}
  - {series: 'kubeshard_replica_ready{namespace="shop", shard_group="bundles", pod="b"}', values: 1x9 0x20}
  alert_rule_test:
  - {alertname: KubeshardReplicaNotReady, eval_time: 12m}
  - alertname: KubeshardReplicaNotReady
    eval_time: 21m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: shop, shard_group: bundles}
      exp_annotations:
        summary: 1 of the replicas of bundles cannot work.
        command: kubectl shard status bundles -n shop

- name: a rolling update is silent; endless handoffs are not
  interval: 1m
  input_series:
  - {series: 'kubeshard_handoff_seconds_count{namespace="shop", shard_group="bundles", pod="a"}', values: 0+5x10 50x49 50+2x60}
  alert_rule_test:
  - {alertname: KubeshardHandoffsKeepHappening, eval_time: 45m}
  - alertname: KubeshardHandoffsKeepHappening
    eval_time: 110m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: shop, shard_group: bundles}
      exp_annotations:
        summary: The ranges of bundles keep moving.
        command: kubectl events -n shop --for lease/bundles.plan

- name: bursts that are worked off are silent; a standing backlog is not
  interval: 1m
  input_series:
  - {series: 'kubeshard_waiting_requests{namespace="shop", shard_group="bundles", pod="a"}', values: 9000x9 0 9000x9 0 9000x9 0 500x40}
  alert_rule_test:
  - {alertname: KubeshardWorkPilingUp, eval_time: 31m}
  - alertname: KubeshardWorkPilingUp
    eval_time: 70m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: shop, shard_group: bundles}
      exp_annotations:
        summary: A replica of bundles does not keep up with its work.
        command: kubectl shard status bundles -n shop -o wide

- name: a failed write is silent; requests that cannot be forwarded for minutes are not
  interval: 1m
  input_series:
  - {series: 'kubeshard_unforwarded_requests{namespace="shop", shard_group="bundles", pod="a"}', values: 0 7 7 0x6 16x10}
  alert_rule_test:
  - {alertname: KubeshardCannotForward, eval_time: 8m}
  - alertname: KubeshardCannotForward
    eval_time: 18m
    exp_alerts:
    - exp_labels: {severity: warning, namespace: shop, shard_group: bundles}
      exp_annotations:
        summary: 16 requests of bundles cannot be passed to their owners.
        command: kubectl events -n shop --for lease/bundles.plan

- name: reads from the index are silent; scans are not
  interval: 1m
  input_series:
  - {series: 'apiserver_shard_reads_total{group="apps", resource="deployments", source="index"}', values: 0+6000x50}
  - {series: 'apiserver_shard_reads_total{group="apps", resource="replicasets", source="scan"}', values: 0+120x50}
  alert_rule_test:
  - {alertname: KubeshardServerScanning, eval_time: 20m}
  - alertname: KubeshardServerScanning
    eval_time: 45m
    exp_alerts:
    - exp_labels: {severity: warning, group: apps, resource: replicasets}
      exp_annotations:
        summary: Each sharded read of replicasets costs the API server the whole collection.
        command: kubectl shard check replicasets

- name: one write by a rival is loud, until ten minutes after the last
  interval: 1m
  input_series:
  - {series: 'kubeshard_rival_writes_total{namespace="kube-system", pod="a"}', values: 0x10 1x20}
  - {series: 'kubeshard_rival_writes_total{namespace="kube-system", pod="b"}', values: 0x31}
  alert_rule_test:
  - {alertname: KubeshardRivalController, eval_time: 10m}
  - alertname: KubeshardRivalController
    eval_time: 12m
    exp_alerts:
    - exp_labels: {severity: critical, namespace: kube-system}
      exp_annotations:
        summary: A kube-controller-manager runs the workload controllers too, so workloads have two owners.
        command: kubectl logs -n kube-system -l app=kubeshard-controller-manager
  - {alertname: KubeshardRivalController, eval_time: 25m}
