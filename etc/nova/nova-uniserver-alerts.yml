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

      # These last as long as their condition. last_over_time bridges the change from one
      # recovery service to the next, for which the old one's values count five minutes more.
      - alert: UniServerServersDown
        expr: max(last_over_time(uniserver_servers_down[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} servers are still on hosts that are down. Run nova-uniserver server list."

      - alert: UniServerServersStranded
        expr: max(last_over_time(uniserver_servers_to_move{status="stranded"}[5m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} servers cannot leave their hosts. Run nova-uniserver server list."

      - alert: UniServerMaintenanceBlocked
        expr: max(last_over_time(uniserver_servers_to_move{status="blocked"}[5m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} servers cannot leave hosts in maintenance. Run nova-uniserver maintenance list."

      - alert: UniServerServersEvicted
        expr: max(last_over_time(uniserver_servers_evicted[5m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} evicted servers wait for room."

      - alert: UniServerHostsUnfenced
        expr: max(last_over_time(uniserver_hosts_in_trouble{trouble="unfenced"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} hosts are down with servers, and are not fenced. Run nova-uniserver status."

      - alert: UniServerHostsFenced
        expr: max(last_over_time(uniserver_hosts_in_trouble{trouble="fenced"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} hosts are fenced, and wait for repair."

      - alert: UniServerFleetPaused
        expr: max(last_over_time(uniserver_fleet_paused[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The whole fleet is paused, so no host would be drained or evacuated."

      - alert: UniServerHostsPaused
        expr: max(last_over_time(uniserver_hosts_paused[5m])) > 0
        for: 12h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} hosts are paused, and would not be drained or evacuated."

      - alert: UniServerEvictionBudgetSpent
        expr: |
          min by (budget) (last_over_time(uniserver_eviction_budget_left[5m])) == 0
          and on () max(last_over_time(uniserver_eviction_budget[5m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "No more servers may be evicted for {{ $labels.budget }} at present."

      - alert: UniServerFencingStopped
        expr: max(last_over_time(uniserver_fencing_stopped[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No host is fenced, because the trouble looks fleet-wide. Run nova-uniserver status."

      - alert: UniServerCapacityShort
        expr: max by (loss) (last_over_time(uniserver_capacity_survives{required="true", answer="no"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "High-priority servers would stay down after the loss of {{ $labels.loss }}. Run nova-uniserver capacity."

      - alert: UniServerCapacityUnproven
        expr: max by (loss) (last_over_time(uniserver_capacity_survives{required="true", answer="unproven"}[5m])) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "It is not proven that the high-priority servers survive the loss of {{ $labels.loss }}."

      - alert: UniServerHostsUnrecoverable
        expr: max(last_over_time(uniserver_hosts_unrecoverable[5m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} hosts could not be recovered if they died now. Run nova-uniserver status."

      - alert: UniServerHostNotWoken
        expr: max by (host) (last_over_time(uniserver_host_not_woken[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} was parked, and does not wake. Check its power and its console."

      - alert: UniServerHostsHot
        expr: max(last_over_time(uniserver_hosts_hot[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} hosts are above max_inlet_temperature. Run nova-uniserver power list."

      - alert: UniServerRecoveryStalled
        expr: uniserver_recovery_loop_stalled == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The loop {{ $labels.loop }} of the recovery service on {{ $labels.instance }} fails or hangs."

      - alert: UniServerGaugesStale
        expr: uniserver_gauges_stale == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The gauges of the group {{ $labels.group }} are outdated, and so are their alerts."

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
          increase(uniserver_events_total{kind=~"fenced|fence_device|fault|fleet_trouble|guest_down|eviction_failed|leftovers|margins_failed|parking_failed|part_warning|priority_rules|source_fault|state_lost|state_unsaved"}[30m]) > 0
          or (uniserver_events_total{kind=~"fenced|fence_device|fault|fleet_trouble|guest_down|eviction_failed|leftovers|margins_failed|parking_failed|part_warning|priority_rules|source_fault|state_lost|state_unsaved"} > 0
              unless uniserver_events_total offset 30m)
        labels: {severity: warning}
        annotations:
          summary: "The log of the {{ $labels.service }} service on {{ $labels.instance }} has the alert {{ $labels.kind }}."
