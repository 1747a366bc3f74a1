{{/* sandboxd.toml. The user's text comes first and as it is, since the order of its tables counts. */}}
{{- define "sandboxd.config" -}}
{{- $text := trimPrefix "\ufeff" .Values.config }}
{{- $parsed := fromToml $text }}
{{- with $parsed.Error }}
  {{- fail (printf "`config` is not TOML: %s. Give a file with --set-file config=FILE" .) }}
{{- end }}
{{- $tls := printf "/run/secrets/%s/tls" .Values.tlsSecret }}
{{- $tables := dict
  "daemon" (dict "drain_time" (printf "%ds" (int .Values.drainSeconds)))
  "listen" (dict
    "address" "0.0.0.0:7443"
    "probes" "0.0.0.0:7480"
    "certificate" (print $tls ".crt")
    "key" (print $tls ".key")
    "only_daemon" (eq (int .Values.replicas.max) 1)) }}
{{- $text }}
{{- range $name, $own := $tables }}
  {{- if hasKey $parsed $name }}
    {{- fail (printf "`config` has [%s], which the chart writes; move its keys to the value `%s`" $name $name) }}
  {{- end }}
  {{- $given := default dict (get $.Values $name) }}
  {{- range $key, $_ := $given }}
    {{- if hasKey $own $key }}
      {{- fail (printf "the chart sets %s.%s; leave it out, and see drainSeconds, tlsSecret and replicas" $name $key) }}
    {{- end }}
  {{- end }}
  {{- printf "\n[%s]\n" $name }}
  {{- range $key, $value := merge $own $given }}
    {{- printf "%s = %s\n" $key (toJson $value) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The names of the Secrets in the config's paths, as a JSON list. */}}
{{- define "sandboxd.secrets" -}}
{{- $names := list }}
{{- $values := include "sandboxd.config" . | fromToml | toJson }}
{{- range regexFindAll "/run/secrets/[a-z0-9][a-z0-9.-]*" $values -1 }}
  {{- $names = append $names (base .) }}
{{- end }}
{{- without $names "kubernetes.io" | uniq | toJson }}
{{- end }}
