apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: issuer
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: issuer}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 500m}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: listener-resolver
  namespace: keyrail-system
  labels:
    app.kubernetes.io/part-of: keyrail
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: listener-resolver}
  minReplicas: 2
  maxReplicas: 4
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: 500m}
