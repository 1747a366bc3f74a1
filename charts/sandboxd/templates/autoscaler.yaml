{{- if gt (int .Values.replicas.min) (int .Values.replicas.max) }}
  {{- fail (printf "replicas.min is %v, which is above replicas.max; set both" .Values.replicas.min) }}
{{- end }}
# It alone sets the number of pods, so that an upgrade does not reset that.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "sandboxd.metadata" . }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: StatefulSet, name: {{ .Release.Name | quote }} }
  minReplicas: {{ int .Values.replicas.min }}
  maxReplicas: {{ int .Values.replicas.max }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: {{ int .Values.replicas.cpuPercent }} }
