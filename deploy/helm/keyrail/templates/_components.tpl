{{/* The patches of the components in kustomize/components, which give the reasons. */}}

{{ define "keyrail.components" }}
  {{ $on := .Values.components }}
  {{ $isServer := ne .object.kind "DaemonSet" }}

  {{ if and $on.small $isServer }}
    {{ set .object.spec "replicas" 1 }}
  {{ end }}

  {{ if and $on.autoscaling (has .name (list "issuer" "listener-resolver")) }}
    {{ unset .object.spec "replicas" }}
  {{ end }}

  {{ if and $on.bundleEndpoint (eq .name "issuer") }}
    {{ include "keyrail.setEnv" (list .container (dict "KEYRAIL_BUNDLE_ADDRESS" "[::]:8444")) }}
    {{ include "keyrail.append" (list .container "ports" (list (dict "name" "bundles" "containerPort" 8444))) }}
  {{ end }}

  {{ if and $on.postgresOperator (eq .name "cluster-gate") }}
    {{ include "keyrail.setEnv" (list .container (dict "KEYRAIL_POSTGRES_OPERATOR" "default/postgres-operator")) }}
  {{ end }}

  {{ if and $on.rollOnChange (eq .name "cluster-gate") }}
    {{ include "keyrail.setEnv" (list .container (dict "KEYRAIL_ROLL_ON_CHANGE" true)) }}
  {{ end }}

  {{ if and $on.confinedIssuer (eq .name "issuer") }}
    {{ include "keyrail.setEnv" (list .container (dict "KEYRAIL_SECRET_NAMESPACES" (join "," .Values.secretNamespaces))) }}
  {{ end }}

  {{ if and $on.signerOnly (eq .name "issuer") }}
    {{ set .object.metadata.labels "keyrail.dev/signer-only" "true" }}
  {{ end }}

  {{ if and $on.reload (eq .name "csi-node") }}
    {{ set .pod "hostPID" true }}
    {{ set .pod "securityContext" (fromYaml "appArmorProfile: {type: Unconfined}") }}
    {{ include "keyrail.setEnv" (list .container (dict "KEYRAIL_RELOAD" true)) }}
  {{ end }}

  {{ if and $on.workloadApi (eq .name "issuer") }}
    {{ include "keyrail.setEnv" (list .container (dict "KEYRAIL_DISCOVERY_ADDRESS" "[::]:8081")) }}
    {{ include "keyrail.append" (list .container "ports" (list (dict "name" "discovery" "containerPort" 8081))) }}
  {{ end }}

  {{ if and $on.trustedNodes $isServer }}
    {{ set .pod.nodeSelector "node-restriction.kubernetes.io/keyrail" "trusted" }}
  {{ end }}

  {{ if $on.hostNetwork }}{{ include "keyrail.hostNetwork" . }}{{ end }}
  {{ if $on.secretsStore }}{{ include "keyrail.secretsStore" . }}{{ end }}
  {{ if and $on.secretSync (eq .name "store-sync") }}{{ include "keyrail.secretSync" . }}{{ end }}
  {{ if $on.unprivileged }}{{ include "keyrail.unprivileged" . }}{{ end }}
  {{ if $on.existingNats }}{{ include "keyrail.existingNats" . }}{{ end }}
{{ end }}

{{ define "keyrail.components.rules" }}
  {{ if and .Values.components.confinedIssuer (eq .object.kind "ClusterRole") (eq .name "keyrail-issuer") }}
    {{ range .object.rules }}
      {{ set . "resources" (without .resources "secrets") }}
    {{ end }}
  {{ end }}
  {{ if and .Values.components.openshift (eq .object.kind "ClusterRole") (eq .name "keyrail-restarter") }}
    {{ $rule := fromYaml `{apiGroups: [""], resources: [pods], verbs: [delete]}` }}
    {{ include "keyrail.append" (list .object "rules" (list $rule)) }}
  {{ end }}
  {{ if and .Values.components.secretsStore (eq .object.kind "ClusterRole") (eq .name "keyrail-csi-node") }}
    {{ $rule := fromYaml "{apiGroups: [secrets-store.csi.x-k8s.io], resources: [secretproviderclasses], verbs: [get, list, watch]}" }}
    {{ include "keyrail.append" (list .object "rules" (list $rule)) }}
  {{ end }}
{{ end }}

{{ define "keyrail.hostNetwork" }}
  {{ with $https := get (dict "cluster-gate" 9448 "conversion-webhook" 9450) .name }}
    {{ $admin := add1 $https }}
    {{ set $.pod "hostNetwork" true }}
    {{ set $.pod "dnsPolicy" "ClusterFirstWithHostNet" }}
    {{ set $.object.spec.strategy "rollingUpdate" (dict "maxSurge" 0 "maxUnavailable" 1) }}
    {{ set $.container "ports" (list (dict "name" "admin" "containerPort" $admin) (dict "name" "https" "containerPort" $https)) }}
    {{ include "keyrail.setEnv" (list $.container (dict "KEYRAIL_ADMIN_ADDRESS" (print "[::]:" $admin) "KEYRAIL_WEBHOOK_ADDRESS" (print "[::]:" $https))) }}
  {{ end }}
{{ end }}

{{ define "keyrail.secretsStore" }}
  {{ if has .name (list "csi-node" "provisioner") }}
    {{ include "keyrail.setEnv" (list .container (dict "KEYRAIL_SECRETS_STORE" true)) }}
  {{ end }}
  {{ if eq .name "csi-node" }}
    {{ $plugin := "/var/lib/kubelet/plugins/secrets-store.csi.k8s.io" }}
    {{ $volume := dict "name" "store-plugin" "hostPath" (dict "path" $plugin "type" "DirectoryOrCreate") }}
    {{ include "keyrail.mount" (list . $volume (dict "mountPath" $plugin)) }}
    {{ include "keyrail.providers" . }}
  {{ end }}
{{ end }}

{{ define "keyrail.providers" }}
  {{ range $name, $path := dict "providers-etc" "/etc/kubernetes/secrets-store-csi-providers" "providers-run" "/var/run/secrets-store-csi-providers" }}
    {{ $volume := dict "name" $name "hostPath" (dict "path" $path "type" "DirectoryOrCreate") }}
    {{ include "keyrail.mount" (list $ $volume (dict "mountPath" $path "readOnly" true)) }}
  {{ end }}
{{ end }}

{{ define "keyrail.secretSync" }}
  {{ range $key, $value := fromYaml "{runAsNonRoot: false, runAsUser: 0, seLinuxOptions: {type: spc_t}}" }}
    {{ set $.pod.securityContext $key $value }}
  {{ end }}
  {{ range $name, $field := dict "KEYRAIL_SYNC_NODE" "spec.nodeName" "KEYRAIL_POD_UID" "metadata.uid" }}
    {{ include "keyrail.append" (list $.container "env" (list (dict "name" $name "valueFrom" (dict "fieldRef" (dict "fieldPath" $field))))) }}
  {{ end }}
  {{ set .container.resources.limits "memory" "512Mi" }}
  {{ include "keyrail.providers" . }}
  {{ $inbox := fromYaml "{name: inbox, emptyDir: {medium: Memory, sizeLimit: 128Mi}}" }}
  {{ include "keyrail.mount" (list . $inbox (dict "mountPath" "/var/run/keyrail/inbox")) }}
{{ end }}

{{ define "keyrail.unprivileged" }}
  {{ if eq .name "csi-node" }}
    {{ include "keyrail.setEnv" (list .container (dict "KEYRAIL_UNPRIVILEGED" true)) }}
    {{ set (first .container.volumeMounts) "mountPropagation" "HostToContainer" }}
    {{ set .container "securityContext" (fromYaml `
      runAsUser: 0
      runAsGroup: 0
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      seccompProfile: {type: RuntimeDefault}
      seLinuxOptions: {type: spc_t}
      capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL]}
    `) }}
  {{ end }}
{{ end }}

{{ define "keyrail.existingNats" }}
  {{ if hasKey .object.spec.template.metadata.labels "keyrail.dev/bus-identity" }}
    {{ $directory := "/var/run/keyrail/nats" }}
    {{ $volume := dict "name" "nats" "secret" (dict "secretName" (print "nats-" .name)) }}
    {{ include "keyrail.mount" (list . $volume (dict "mountPath" $directory "readOnly" true)) }}
    {{ include "keyrail.setEnv" (list .container (dict "KEYRAIL_BUS_TLS" $directory)) }}
    {{ $url := fromYaml "{name: KEYRAIL_BUS_URL, valueFrom: {configMapKeyRef: {name: nats-address, key: url}}}" }}
    {{ include "keyrail.append" (list .container "env" (list $url)) }}
  {{ end }}
{{ end }}

{{/* What the component `monitoring` generates. */}}
{{ define "keyrail.dashboard" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: keyrail-dashboard
  labels: {grafana_dashboard: "1"}
data:
  keyrail.json: {{ .Files.Get "kustomize/components/monitoring/dashboard.json" | toJson }}
{{ end }}
