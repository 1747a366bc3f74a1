# Prometheus alert rules for sandboxd's metrics. docs/rollout.md says how they get there.
# A counter's first value is no increase, so these go by when a finding was last sent.
groups:
  - name: sandboxd
    rules:
      - alert: SandboxdRecordAltered
        expr: time() - sandboxd_finding_last_seen_seconds{sandboxd_finding="record_altered"} < 3600
        labels: {severity: critical}
        annotations:
          summary: "The audit record of {{ $labels.user_name }} on {{ $labels.host_name }} was altered"
      - alert: SandboxdDangerousCombination
        expr: time() - sandboxd_finding_last_seen_seconds{sandboxd_finding="dangerous_combination"} < 900
        labels: {severity: warning}
        annotations:
          summary: "A call on {{ $labels.host_name }} could send private data after untrusted input"
      - alert: SandboxdCallRefused
        expr: time() - sandboxd_finding_last_seen_seconds{sandboxd_finding="refused"} < 900
        labels: {severity: warning}
        annotations:
          summary: "A call by {{ $labels.user_name }} on {{ $labels.host_name }} was refused"
      - alert: SandboxdWouldRefuse
        expr: time() - sandboxd_finding_last_seen_seconds{sandboxd_finding="would_refuse"} < 900
        labels: {severity: info}
        annotations:
          summary: "The report-only ceiling would refuse a call on {{ $labels.host_name }}"
      - alert: SandboxdManyDenials
        expr: increase(sandboxd_findings_total{sandboxd_finding="denial"}[10m]) > 50
        labels: {severity: warning}
        annotations:
          summary: "Tools on {{ $labels.host_name }} keep trying what their sandboxes refuse"
      - alert: SandboxdWithoutCeiling
        expr: time() - sandboxd_heartbeat_seconds{sandboxd_ceiling=""} < 180
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host_name }} runs with no ceiling"
      - alert: SandboxdCeilingsDiffer
        expr: count(count by (sandboxd_ceiling) (time() - sandboxd_heartbeat_seconds < 180)) > 1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "More than one ceiling has been in force for six hours"
      - alert: SandboxdExportBehind
        expr: sandboxd_export_backlog > 1000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Events from {{ $labels.host_name }} are not being accepted"
