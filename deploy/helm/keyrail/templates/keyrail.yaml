{{- /*
The chart has no manifests of its own. It reads those that the kustomizations list, changes them as
the components' patches would (_components.tpl), and then as the values say (_values.tpl).
e2e/tests/manifests holds the result equal to kustomize's.
*/ -}}

{{- if and .Values.components.openshift .Values.components.hostNetwork }}
  {{- fail "OpenShift admits no webhook on the host's network, and needs none: turn components.hostNetwork off" }}
{{- end }}

{{- if and .Values.components.secretSync (not .Values.components.secretsStore) }}
  {{- fail "components.secretSync needs store-sync: turn components.secretsStore on" }}
{{- end }}

{{- $directories := list "base" }}
{{- range $component, $isOn := .Values.components }}
  {{- if $isOn }}
    {{- $directories = append $directories (print "components/" (kebabcase $component)) }}
  {{- end }}
{{- end }}

{{- $documents := list }}
{{- range $directory := $directories }}
  {{- range $file := ($.Files.Get (printf "kustomize/%s/kustomization.yaml" $directory) | fromYaml).resources }}
    {{- $documents = concat $documents ($.Files.Get (printf "kustomize/%s/%s" $directory $file) | splitList "\n---\n") }}
  {{- end }}
{{- end }}
{{- if .Values.components.monitoring }}
  {{- $documents = append $documents (include "keyrail.dashboard" .) }}
{{- end }}

{{- range $document := compact $documents }}
  {{- $object := $document | replace "namespace: keyrail-system" (printf "namespace: %q" $.Release.Namespace) | fromYaml }}
  {{- $isNats := has $object.metadata.name (list "nats" "nats-routes") }}
  {{- $isForVolumes := regexMatch "^((keyrail-)?(csi-node|listener-resolver|provisioner|restarter)(-.*)?|secrets[.]stackable[.]tech)$" $object.metadata.name }}
  {{- /* The namespace is the user's. Uninstalling must not delete it, since it holds the CAs. */}}
  {{- if not (or (eq $object.kind "Namespace") (and $isNats $.Values.components.existingNats) (and $isForVolumes $.Values.components.signerOnly)) }}
    {{- $it := dict "Values" $.Values "Chart" $.Chart "Release" $.Release "object" $object "name" $object.metadata.name }}
    {{- $_ := include "keyrail.metadata" $it }}
    {{- $_ = include "keyrail.components.rules" $it }}
    {{- if has $object.kind (list "DaemonSet" "Deployment" "StatefulSet") }}
      {{- $_ = set $it "pod" $object.spec.template.spec }}
      {{- $_ = set $it "container" (first $it.pod.containers) }}
      {{- $_ = include "keyrail.components" $it }}
      {{- $_ = include "keyrail.values" $it }}
    {{- end }}
---
{{ toYaml $object }}
  {{- end }}
{{- end }}
