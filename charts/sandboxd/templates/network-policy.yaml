{{- if .Values.networkPolicy.enabled }}
{{- $four := list "10.0.0.0/8" "100.64.0.0/10" "169.254.0.0/16" "172.16.0.0/12" "192.168.0.0/16" "240.0.0.0/4" }}
{{- $six := list "fc00::/7" "fe80::/10" }}
{{- range .Values.clusterNetworks }}
  {{- if contains ":" . }}{{ $six = append $six . }}{{ else }}{{ $four = append $four . }}{{ end }}
{{- end }}
# A second fence. The first is the daemon's gateway, which every connection of a tool passes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "sandboxd.metadata" . }}
spec:
  podSelector:
    matchLabels:
      {{- include "sandboxd.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.callers }}
      ports:
        - { protocol: TCP, port: 7443 }
  egress:
    - ports:
        - { protocol: UDP, port: 53 }
        - { protocol: TCP, port: 53 }
    - to:
        - ipBlock: { cidr: 0.0.0.0/0, except: {{ toJson $four }} }
        - ipBlock: { cidr: "::/0", except: {{ toJson $six }} }
    {{- range .Values.networkPolicy.egress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
