apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: keyrail
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  groups:
    - name: keyrail
      rules:
        - alert: KeyrailNoIssuer
          expr: >-
            absent(keyrail_bus_connected{job="issuer"} == 1)
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "No issuer is on the bus, so no new Pod gets a volume."
        - alert: KeyrailCertificateExpired
          expr: >-
            (keyrail_certificate_expiry_timestamp_seconds > 0) < time()
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "A Pod in {{ $labels.namespace }} holds an expired certificate. Run kubectl keyrail explain -n {{ $labels.namespace }}."
        - alert: KeyrailCertificatesInTrouble
          expr: >-
            sum without (state) (keyrail_volumes_in_trouble) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "A certificate in {{ $labels.namespace }} has expired, is not being renewed, or is not read by its program. Run kubectl keyrail explain -n {{ $labels.namespace }}."
        - alert: KeyrailCaLost
          expr: >-
            max by (class) (keyrail_ca_lost) > 0
          for: 0m
          labels: {severity: critical}
          annotations:
            summary: "The CA of SecretClass {{ $labels.class }} is gone. Restore its Secret from a current backup."
        - alert: KeyrailBundleStale
          expr: >-
            max by (class) (keyrail_stale_bundles) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "SecretClass {{ $labels.class }} cannot fetch another cluster's bundle, and would miss its next CA. See its condition BundlesCurrent."
        - alert: KeyrailCertificateRequestsWaiting
          expr: >-
            max by (namespace) (min_over_time(keyrail_certificate_requests_open[1m])) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "CertificateRequests in {{ $labels.namespace }} are not being signed. Run kubectl keyrail explain -n {{ $labels.namespace }}."
        - alert: KeyrailVaultFailing
          expr: >-
            max by (class, reason) (keyrail_vault_failing) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "SecretClass {{ $labels.class }} has {{ $labels.reason }}. Its condition gives the fix, and how long mounts go on."
        - alert: KeyrailIntermediateRunningOut
          expr: >-
            keyrail_intermediate_expiry_timestamp_seconds - time() < keyrail_intermediate_lifetime_seconds / 2
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.pod }} has no fresh intermediate for SecretClass {{ $labels.class }}. Its mounts stop when the last expires."
        - alert: KeyrailObjectsLeftOut
          expr: >-
            increase(keyrail_objects_left_out_total[15m]) > 0 or (keyrail_objects_left_out_total unless keyrail_objects_left_out_total offset 15m)
          for: 0m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.job }} leaves out a {{ $labels.kind }}. See the {{ $labels.reason }} Events."
        - alert: KeyrailRenewalsFailing
          expr: >-
            increase(keyrail_renewals_total{outcome="failed"}[5m]) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} cannot renew a volume. See the RenewalFailed Events."
        - alert: KeyrailRestartOverdue
          expr: >-
            increase(keyrail_renewals_total{outcome="last_resort"}[1h]) > 0
          for: 0m
          labels: {severity: warning}
          annotations:
            summary: "A Pod beside {{ $labels.pod }} outlived its restart time. See the RestartOverdue Events."
        - alert: KeyrailRestartsHeldUp
          expr: >-
            max by (namespace) (keyrail_restarts_overdue) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "A Pod in {{ $labels.namespace }} cannot be restarted for its volumes. See the RestartBlocked and RestartDelayed Events."
        - alert: KeyrailCaExpiresSoon
          expr: >-
            max by (class) (keyrail_ca_expiry_timestamp_seconds) - time() < 14 * 86400
          for: 1h
          labels: {severity: warning}
          annotations:
            summary: "The last CA of SecretClass {{ $labels.class }} expires within 14 days."
        - alert: KeyrailMountsWaiting
          expr: >-
            min_over_time(keyrail_mounts_waiting[1m]) > 0 or increase(keyrail_mount_seconds_count{outcome=~"still_waiting|refused|invalid|write_failed"}[5m]) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Mounts on {{ $labels.pod }} wait or fail. Run kubectl keyrail explain on the Pending Pods."
        - alert: KeyrailPodCertificatesWaiting
          expr: >-
            max by (namespace) (min_over_time(keyrail_pod_certificate_requests_open[1m])) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "Pod certificates in {{ $labels.namespace }} are not being signed or renewed. Run kubectl keyrail explain -n {{ $labels.namespace }}."
        - alert: KeyrailSecretSyncFailing
          expr: >-
            max by (namespace) (keyrail_secret_syncs_failing) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Secrets in {{ $labels.namespace }} do not follow their store. Run kubectl keyrail explain -n {{ $labels.namespace }} secretsyncs."
        - alert: KeyrailRollHeld
          expr: >-
            max by (namespace) (keyrail_rolls_held) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Workloads in {{ $labels.namespace }} cannot roll on changes. See their Events RollHeld."
        - alert: KeyrailTrustNotCurrent
          expr: >-
            max by (kind) (keyrail_trust_not_current) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "The trust of a {{ $labels.kind }} is not being kept current. Its status or Events say why."
        - alert: KeyrailOffTheBus
          expr: >-
            keyrail_bus_connected == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} cannot reach NATS."
        - alert: KeyrailNoLeaseHolder
          expr: >-
            max by (job) (keyrail_lease_held) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "No {{ $labels.job }} holds its Lease."
        - alert: KeyrailPodsHeld
          expr: >-
            max by (namespace) (keyrail_gate_pods_held) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "The gate has held Pods in {{ $labels.namespace }} for 30 minutes. List them with the label keyrail.dev/held."
        - alert: KeyrailGateUnreachable
          expr: >-
            max(keyrail_gate_unreachable) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The API server cannot reach the gate, so creations pass unchecked or are refused. Run kubectl keyrail doctor."
