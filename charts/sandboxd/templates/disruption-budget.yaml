apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "sandboxd.metadata" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "sandboxd.selector" . | nindent 6 }}
