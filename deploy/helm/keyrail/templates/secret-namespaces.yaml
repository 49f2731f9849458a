{{- if and .Values.secretNamespaces (not .Values.components.confinedIssuer) }}
  {{- fail "secretNamespaces confines nothing by itself: set components.confinedIssuer too" }}
{{- end }}
{{- range without .Values.secretNamespaces .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keyrail-issuer-secrets
  namespace: {{ quote . }}
  labels:
    app.kubernetes.io/part-of: keyrail
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: keyrail-issuer-secrets
subjects:
  - kind: ServiceAccount
    name: issuer
    namespace: {{ quote $.Release.Namespace }}
{{- end }}
