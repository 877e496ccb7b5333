# Alerts on the metrics of `memattach watch --listen`, which docs/monitoring.md describes.
# List this file under `rule_files` in prometheus.yml.
groups:
  - name: memattach
    rules:
      # Grouped by site, since a finding's process, cause and holder may change as the evidence comes in.
      - alert: MemoryLeakNearsLimit
        expr: min without (pid, kind, cause, holder) (memattach_time_to_limit_seconds) < 3600
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A leak in {{ $labels.instance }} reaches its memory limit in about {{ $value | humanizeDuration }}."
          description: "Its line is {{ or $labels.site \"not known\" }}. SIGUSR1 makes memattach write a report now."

      - alert: MemoryLeak
        expr: max without (pid, kind, cause, holder) (memattach_finding_growth_bytes_per_second{severity="problem"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Memory in {{ $labels.instance }} keeps growing by {{ $value | humanize1024 }}B a second."
          description: "Its line is {{ or $labels.site \"not known\" }}. SIGUSR1 makes memattach write a report now."

      - alert: MemattachIsBehind
        expr: time() - memattach_recording_timestamp_seconds > 300
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "memattach's metrics for {{ $labels.instance }} are {{ $value | humanizeDuration }} old."
          description: "Its disk may be full, or it has too little memory under the job's limit (memattach_paused)."
