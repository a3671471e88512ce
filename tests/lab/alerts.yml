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
