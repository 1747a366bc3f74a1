{{- $secrets := include "sandboxd.secrets" . | fromJsonArray }}
{{- $checksum := dict "checksum/config" (include "sandboxd.config" . | sha256sum) }}
{{- $security := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") "fsGroupChangePolicy" "OnRootMismatch" }}
{{- /* A single pod has no others to hand over to, and its successor waits until it has ended. */}}
{{- $handover := ternary (int .Values.dnsCacheSeconds) 0 (gt (int .Values.replicas.max) 1) }}
# A StatefulSet, so that each pod's record is on a volume that outlives it.
apiVersion: apps/v1
kind: StatefulSet
{{ include "sandboxd.metadata" . }}
spec:
  serviceName: {{ .Release.Name | quote }}
  podManagementPolicy: Parallel
  persistentVolumeClaimRetentionPolicy: { whenDeleted: Retain, whenScaled: Retain }
  selector:
    matchLabels:
      {{- include "sandboxd.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "sandboxd.selector" . | nindent 8 }}
      annotations: {{ merge $checksum (default dict .Values.podAnnotations) | toJson }}
    spec:
      serviceAccountName: {{ .Values.serviceAccount.name | quote }}
      automountServiceAccountToken: {{ .Values.serviceAccount.mountToken }}
      enableServiceLinks: false
      # The pause container is then PID 1, and reaps what a killed process leaves.
      shareProcessNamespace: true
      # The rest is for the last replies and the last export.
      terminationGracePeriodSeconds: {{ add $handover .Values.drainSeconds 15 }}
      securityContext: {{ merge $security (default dict .Values.podSecurityContext) | toJson }}
      {{- range list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- if get $.Values . }}
      {{ . }}: {{ get $.Values . | toJson }}
      {{- end }}
      {{- end }}
      initContainers:
        # Otherwise the runtime makes it for the mount of scratch/, and it would be root's.
        - name: state-directory
          {{- include "sandboxd.container" . | nindent 10 }}
          command: [mkdir, -p, /state/sandboxd]
          volumeMounts:
            - { name: state, mountPath: /state }
      containers:
        - name: sandboxd
          {{- include "sandboxd.container" . | nindent 10 }}
          ports:
            - { name: grpc, containerPort: 7443 }
            - { name: probes, containerPort: 7480 }
          env:
            - name: NODE_ADDRESSES
              valueFrom: { fieldRef: { fieldPath: status.hostIPs } }
            - name: SANDBOXD_INTERNAL_NETWORKS
              value: {{ prepend (default list .Values.clusterNetworks) "$(NODE_ADDRESSES)" | join "," | quote }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          startupProbe:
            httpGet: { port: probes, path: /livez }
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          readinessProbe:
            httpGet: { port: probes, path: /readyz }
            periodSeconds: 3
            timeoutSeconds: 10
          livenessProbe:
            httpGet: { port: probes, path: /livez }
            timeoutSeconds: 10
            failureThreshold: 6
          {{- with $handover }}
          lifecycle:
            preStop: { sleep: { seconds: {{ . }} } }
          {{- end }}
          volumeMounts:
            # A subPath never changes in a running pod, so a broken config stops at the first new one.
            - { name: config, mountPath: /config/sandboxd/sandboxd.toml, subPath: sandboxd.toml }
            - { name: state, mountPath: /state }
            # Tools write to the node's disk, where they cannot fill the record's volume.
            - { name: scratch, mountPath: /state/sandboxd/scratch }
            - { name: tmp, mountPath: /tmp }
            {{- range $index, $name := $secrets }}
            - { name: secret-{{ $index }}, mountPath: /run/secrets/{{ $name }}, readOnly: true }
            {{- end }}
      volumes:
        - { name: config, configMap: { name: {{ .Release.Name | quote }} } }
        - { name: scratch, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        {{- range $index, $name := $secrets }}
        - { name: secret-{{ $index }}, secret: { secretName: {{ quote $name }}, defaultMode: 0440 } }
        {{- end }}
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: {{ .Values.volume.size }} } }
        {{- with .Values.volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
