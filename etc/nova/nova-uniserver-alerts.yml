# Prometheus alert rules. The manual's page on events says what to do about each kind.
groups:
  - name: nova-uniserver
    rules:
      - alert: UniServerHostUnavailable
        expr: uniserver_host_state{state="unavailable"} == 1 unless on (host) uniserver_host_drill == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} is about to fail, and drains all its servers."

      - alert: UniServerHostUnreliable
        expr: uniserver_host_state{state="unreliable"} == 1 unless on (host) uniserver_host_drill == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} drains its high-priority servers."

      - alert: UniServerPartFailing
        expr: uniserver_host_failing_part == 1
        labels: {severity: warning}
        annotations:
          summary: "Check or replace {{ $labels.part }} in {{ $labels.host }}."

      - alert: UniServerHostBlind
        expr: uniserver_host_blind == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} cannot see its hardware errors."

      - alert: UniServerNoActiveRecovery
        expr: absent(uniserver_recovery_active == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No recovery service is active, so no host would be drained or evacuated."

      # The second half catches an alert that came before a process's first scrape.
      - alert: UniServerServersAtRisk
        expr: |
          increase(uniserver_events_total{kind=~"stranded|unfenced|fence_failed|fencing_stopped|evacuation_failed|unreleased|eviction_cap|storage_lost"}[30m]) > 0
          or (uniserver_events_total{kind=~"stranded|unfenced|fence_failed|fencing_stopped|evacuation_failed|unreleased|eviction_cap|storage_lost"} > 0
              unless uniserver_events_total offset 30m)
        labels: {severity: critical}
        annotations:
          summary: "The log of the {{ $labels.service }} service on {{ $labels.instance }} has the alert {{ $labels.kind }}."

      - alert: UniServerNeedsAttention
        expr: |
          increase(uniserver_events_total{kind=~"fenced|fence_device|fault|fleet_trouble|guest_down|eviction_failed|leftovers|margins_failed|part_warning|priority_rules|source_fault|state_lost|state_unsaved"}[30m]) > 0
          or (uniserver_events_total{kind=~"fenced|fence_device|fault|fleet_trouble|guest_down|eviction_failed|leftovers|margins_failed|part_warning|priority_rules|source_fault|state_lost|state_unsaved"} > 0
              unless uniserver_events_total offset 30m)
        labels: {severity: warning}
        annotations:
          summary: "The log of the {{ $labels.service }} service on {{ $labels.instance }} has the alert {{ $labels.kind }}."
