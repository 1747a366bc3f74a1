apiVersion: v1
kind: ConfigMap
{{ include "sandboxd.metadata" . }}
data:
  sandboxd.toml: {{ include "sandboxd.config" . | quote }}
