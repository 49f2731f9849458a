apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: keyrail
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/part-of: keyrail
  podMetricsEndpoints:
    - port: admin
      # A metric of trouble has the `namespace` of the Pods that it is about.
      honorLabels: true
