{{/* Applies the values to one workload. They come after the components, and so overrule them. */}}

{{ define "keyrail.values" }}
  {{ $own := get .Values (.name | camelcase | untitle) | default dict }}

  {{ if eq .name "nats" }}
    {{ $official := splitList ":" .container.image }}
    {{ set .container "image" (printf "%s:%s" ($own.image.repository | default (first $official)) ($own.image.tag | default (last $official))) }}
  {{ else }}
    {{/* Without one, nodes would pull from whoever owns `keyrail` on Docker Hub. */}}
    {{ $registry := required "set image.registry to the registry that has Keyrail's images" .Values.image.registry }}
    {{ set .container "image" (printf "%s/keyrail/%s:%s" (trimSuffix "/" $registry) .name (coalesce $own.tag .Values.image.tag .Chart.AppVersion)) }}
    {{ include "keyrail.setEnv" (list .container ($own.env | default dict)) }}
  {{ end }}
  {{ range .Values.image.pullSecrets }}
    {{ include "keyrail.append" (list $.pod "imagePullSecrets" (list (ternary (dict "name" .) . (kindIs "string" .)))) }}
  {{ end }}

  {{ if hasKey $own "replicas" }}
    {{ if not (hasKey .object.spec "replicas") }}
      {{ fail (printf "components.autoscaling sets the replicas of %s: remove your own count, or turn that off" .name) }}
    {{ end }}
    {{ set .object.spec "replicas" $own.replicas }}
  {{ end }}
  {{ if and (eq .name "nats") (eq (int .object.spec.replicas) 1) }}
    {{/* The last argument lists the routes, and a lone server must not look for a second. */}}
    {{ set .container "args" (append (initial .container.args) (last .container.args | splitList "," | first)) }}
  {{ end }}
  {{ mergeOverwrite .container.resources ($own.resources | default dict) }}

  {{ mergeOverwrite .pod.nodeSelector ($own.nodeSelector | default dict) }}
  {{ if ne .object.kind "DaemonSet" }}
    {{ include "keyrail.append" (list .pod "tolerations" .Values.tolerations) }}
  {{ end }}
  {{ include "keyrail.append" (list .pod "tolerations" $own.tolerations) }}
  {{ range (first .pod.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms).matchExpressions }}
    {{ if eq .key "kubernetes.io/arch" }}
      {{ set . "values" $.Values.architectures }}
    {{ end }}
  {{ end }}

  {{ if has .name (list "csi-node" "store-sync" "workload-api") }}{{ include "keyrail.kubeletDir" . }}{{ end }}
{{ end }}

{{ define "keyrail.kubeletDir" }}
  {{ $usual := "/var/lib/kubelet" }}
  {{ $directory := clean .Values.kubeletDir }}
  {{ if ne $directory $usual }}
    {{ include "keyrail.setEnv" (list .container (dict "KEYRAIL_KUBELET_DIR" $directory)) }}
    {{ range .container.volumeMounts }}
      {{ set . "mountPath" (replace $usual $directory .mountPath) }}
    {{ end }}
    {{ range .pod.volumes }}
      {{ with .hostPath }}{{ set . "path" (replace $usual $directory .path) }}{{ end }}
    {{ end }}
  {{ end }}
{{ end }}
