# Headless, so that its name gives every pod's address and gRPC spreads the calls.
apiVersion: v1
kind: Service
{{ include "sandboxd.metadata" . }}
spec:
  clusterIP: None
  selector:
    {{- include "sandboxd.selector" . | nindent 4 }}
  ports:
    - { name: grpc, port: 7443 }
