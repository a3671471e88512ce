# For: promtool test rules
rule_files: [../../etc/nova/nova-uniserver-alerts.yml]
evaluation_interval: 1m
tests:
  - name: states alert, but drills do not
    interval: 1m
    input_series:
      - {series: 'uniserver_host_state{host="a", state="unavailable"}', values: 0 1}
      - {series: 'uniserver_host_state{host="b", state="unreliable"}', values: 0 1}
      - {series: 'uniserver_host_state{host="c", state="unavailable"}', values: 0 1}
      - {series: 'uniserver_host_state{host="d", state="unreliable"}', values: 0 1}
      - {series: 'uniserver_host_drill{host="a"}', values: 0 0}
      - {series: 'uniserver_host_drill{host="c"}', values: 0 1}
      - {series: 'uniserver_host_drill{host="d"}', values: 0 1}
      - {series: 'uniserver_host_failing_part{host="b", part="DIMM_A1"}', values: _ 1}
    alert_rule_test:
      - {eval_time: 0m, alertname: UniServerHostUnavailable}
      - eval_time: 1m
        alertname: UniServerHostUnavailable
        exp_alerts:
          - exp_labels: {host: a, state: unavailable, severity: critical}
            exp_annotations: {summary: "a is about to fail, and drains all its servers."}
      - eval_time: 1m
        alertname: UniServerHostUnreliable
        exp_alerts:
          - exp_labels: {host: b, state: unreliable, severity: warning}
            exp_annotations: {summary: b drains its high-priority servers.}
      - eval_time: 1m
        alertname: UniServerPartFailing
        exp_alerts:
          - exp_labels: {host: b, part: DIMM_A1, severity: warning}
            exp_annotations: {summary: Check or replace DIMM_A1 in b.}

  - name: blindness and a lack of recovery alert once they last
    interval: 1m
    input_series:
      - {series: 'uniserver_host_blind{host="a"}', values: 1x20}
      - {series: 'uniserver_recovery_active{service="recovery"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 14m, alertname: UniServerHostBlind}
      - {eval_time: 14m, alertname: UniServerNoActiveRecovery}
      - eval_time: 16m
        alertname: UniServerHostBlind
        exp_alerts:
          - exp_labels: {host: a, severity: warning}
            exp_annotations: {summary: a cannot see its hardware errors.}
      - eval_time: 16m
        alertname: UniServerNoActiveRecovery
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No recovery service is active, so no host would be drained or evacuated.

  - name: an event alerts for half an hour, also if it came before the first scrape
    interval: 1m
    input_series:
      - series: 'uniserver_events_total{instance="a", service="compute", kind="stranded"}'
        values: 0x40 1x40
      - series: 'uniserver_events_total{instance="a", service="compute", kind="state_lost"}'
        values: 1x80
    alert_rule_test:
      - {eval_time: 40m, alertname: UniServerServersAtRisk}
      - eval_time: 45m
        alertname: UniServerServersAtRisk
        exp_alerts:
          - exp_labels: {instance: a, service: compute, kind: stranded, severity: critical}
            exp_annotations:
              summary: The log of the compute service on a has the alert stranded.
      - {eval_time: 75m, alertname: UniServerServersAtRisk}
      - eval_time: 5m
        alertname: UniServerNeedsAttention
        exp_alerts:
          - exp_labels: {instance: a, service: compute, kind: state_lost, severity: warning}
            exp_annotations:
              summary: The log of the compute service on a has the alert state_lost.
      - {eval_time: 35m, alertname: UniServerNeedsAttention}

  - name: a server that is down alerts until it is back, also across a change of service
    interval: 1m
    input_series:
      - {series: 'uniserver_servers_down{instance="a"}', values: 2x59 stale}
      - {series: 'uniserver_servers_down{instance="b"}', values: _x62 2x117 0x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: UniServerServersDown}
      - &down
        eval_time: 61m
        alertname: UniServerServersDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 2 servers are still on hosts that are down. Run nova-uniserver server list.
      - {<<: *down, eval_time: 179m}
      - {eval_time: 181m, alertname: UniServerServersDown}

  - name: each gauge alerts for as long as its condition holds
    interval: 5m
    input_series:
      - {series: 'uniserver_servers_to_move{status="stranded"}', values: 1x160 0x10}
      - {series: 'uniserver_servers_to_move{status="blocked"}', values: 1x160 0x10}
      - {series: 'uniserver_servers_evicted', values: 1x160 0x10}
      - {series: 'uniserver_hosts_in_trouble{trouble="unfenced"}', values: 1x160 0x10}
      - {series: 'uniserver_hosts_in_trouble{trouble="fenced"}', values: 1x160 0x10}
      - {series: 'uniserver_fleet_paused', values: 1x160 0x10}
      - {series: 'uniserver_hosts_paused', values: 1x160 0x10}
      - {series: 'uniserver_fencing_stopped', values: 1x160 0x10}
      - {series: 'uniserver_capacity_survives{loss="1 host", required="true", answer="no"}', values: 1x160 0x10}
      - {series: 'uniserver_capacity_survives{loss="2 hosts", required="true", answer="unproven"}', values: 1x160 0x10}
      - {series: 'uniserver_hosts_unrecoverable', values: 1x160 0x10}
      - {series: 'uniserver_recovery_loop_stalled{loop="moves"}', values: 1x160 0x10}
      - {series: 'uniserver_gauges_stale{group="fleet"}', values: 1x160 0x10}
      - {series: 'uniserver_eviction_budget_left{budget="rescues"}', values: 0x160 1x10}
      # These never alert.
      - {series: 'uniserver_eviction_budget', values: 9x170}
      - {series: 'uniserver_recovery_active', values: 1x170}
      - {series: 'uniserver_servers_to_move{status="moving"}', values: 1x170}
      - {series: 'uniserver_capacity_survives{loss="1 rack", required="false", answer="no"}', values: 1x170}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 13h
        exp_samples: [{value: 14}]
      - expr: count(ALERTS{alertname="UniServerMaintenanceBlocked", severity="warning"})
        eval_time: 13h
        exp_samples: [{value: 1}]
      - {expr: ALERTS, eval_time: 14h}

  - name: a host that does not wake alerts at once, and hot hosts after five minutes
    interval: 1m
    input_series:
      - {series: 'uniserver_host_not_woken{host="a"}', values: 1x10 stale}
      - {series: 'uniserver_hosts_hot', values: 2x10 0x10}
    alert_rule_test:
      - eval_time: 1m
        alertname: UniServerHostNotWoken
        exp_alerts:
          - exp_labels: {severity: warning, host: a}
            exp_annotations:
              summary: a was parked, and does not wake. Check its power and its console.
      - {eval_time: 17m, alertname: UniServerHostNotWoken}
      - {eval_time: 4m, alertname: UniServerHostsHot}
      - eval_time: 6m
        alertname: UniServerHostsHot
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: 2 hosts are above max_inlet_temperature. Run nova-uniserver power list.
      - {eval_time: 12m, alertname: UniServerHostsHot}
