# Prometheus alert rules for workers that are scraped under the job `plugbox`.
groups:
  - name: plugbox
    rules:
      - alert: PlugboxWorkerDown
        expr: up{job="plugbox"} == 0 or absent(up{job="plugbox"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A worker does not answer, or none is found. Read its log, and run `plugbox doctor` beside it.
      - alert: PlugboxRequestsFailing
        expr: sum(rate(plugbox_requests_total{status=~"5.."}[5m])) / sum(rate(plugbox_requests_total{route!~"/healthz|/metrics"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests end in a server error. Check the database and the sandboxes' engine.
      - alert: PlugboxTurnsFailing
        expr: sum(increase(plugbox_turn_seconds_count{status="failed"}[15m])) / sum(increase(plugbox_turn_seconds_count[15m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of turns fail. The log's `turn_ended` lines have the codes.
      - alert: PlugboxNearlyFull
        expr: plugbox_sandboxes / plugbox_sandboxes_limit > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near `max_sessions`. Add a worker, or raise it."
      - alert: PlugboxSandboxesEnding
        expr: increase(plugbox_failures_total{event="sandbox_ended"}[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "Sandboxes of {{ $labels.instance }} end unasked, as at a memory or disk limit. The log has each cause."
      - alert: PlugboxLogLinesDropped
        expr: increase(plugbox_log_lines_dropped[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Nothing reads the log of {{ $labels.instance }} in time, so audit lines are lost."
