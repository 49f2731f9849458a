{{/* Each of these changes `.object` in place. Callers discard their output. */}}

{{/* What kustomize's `namespace` and `labels` do. */}}
{{ define "keyrail.metadata" }}
  {{ $ours := dict "app.kubernetes.io/part-of" "keyrail" }}
  {{/* listener-operator may have come to use these, so uninstalling by that label must spare them. */}}
  {{ if not (hasSuffix ".listeners.stackable.tech" .name) }}
    {{ merge .object.metadata (dict "labels" (deepCopy $ours)) }}
  {{ end }}
  {{ with dig "spec" "template" "metadata" "labels" nil .object }}
    {{ merge . $ours }}
  {{ end }}

  {{ if not (regexMatch "^(ClusterRole.*|CSIDriver|CustomResourceDefinition|(Mutating|Validating).*|(Priority|Storage)Class)$" .object.kind) }}
    {{ set .object.metadata "namespace" .Release.Namespace }}
  {{ end }}
  {{ range .object.subjects }}
    {{ if eq .kind "ServiceAccount" }}
      {{ set . "namespace" $.Release.Namespace }}
    {{ end }}
  {{ end }}

  {{/* Deleting a CRD would delete every class. */}}
  {{ if eq .object.kind "CustomResourceDefinition" }}
    {{ merge .object.metadata (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
  {{ end }}
{{ end }}

{{/* Takes an object, the name of a list in it, and the items to add. */}}
{{ define "keyrail.append" }}
  {{ $object := index . 0 }}
  {{ $field := index . 1 }}
  {{ with index . 2 }}
    {{ set $object $field (concat (get $object $field | default list) .) }}
  {{ end }}
{{ end }}

{{/* Takes a container, and a map of the variables to set or replace. */}}
{{ define "keyrail.setEnv" }}
  {{ $container := index . 0 }}
  {{ $new := index . 1 }}
  {{ $env := list }}
  {{ range $container.env }}
    {{ if not (hasKey $new .name) }}
      {{ $env = append $env . }}
    {{ end }}
  {{ end }}
  {{ range $name, $value := $new }}
    {{/* As JSON, a large number keeps its digits. */}}
    {{ $env = append $env (dict "name" $name "value" (ternary $value (toJson $value) (kindIs "string" $value))) }}
  {{ end }}
  {{ set $container "env" $env }}
{{ end }}

{{/* Takes the context, a volume and its mount. The mount gets the volume's name. */}}
{{ define "keyrail.mount" }}
  {{ $it := index . 0 }}
  {{ $volume := index . 1 }}
  {{ include "keyrail.append" (list $it.pod "volumes" (list $volume)) }}
  {{ include "keyrail.append" (list $it.container "volumeMounts" (list (set (index . 2) "name" $volume.name))) }}
{{ end }}
