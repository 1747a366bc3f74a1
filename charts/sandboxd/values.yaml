# Required: an image that you built from images/daemon/Dockerfile, or on top of it.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# A Secret with tls.crt and tls.key, for the name by which callers reach the Service.
tlsSecret: sandboxd-tls

# sandboxd.toml, without [daemon] and [listen]. Give yours with --set-file config=sandboxd.toml.
# Each Secret that it names in a path /run/secrets/NAME/KEY is mounted there.
config: |
  [clients.app]
  token_file = "/run/secrets/sandboxd-tokens/app"
  allow = ["run_shell", "run_python"]
  profiles = ["default"]

# Keys of those two tables. A path in them mounts its Secret too.
daemon:
  max_calls: 8
listen: {}

# The autoscaler keeps the pods' mean CPU use near this share of what they request.
# With max: 1, idempotency keys are accepted.
replicas:
  min: 2
  max: 10
  cpuPercent: 70

# A pod that passes its memory limit is killed whole. Keep that above max_calls times the profiles'
# limits.memory, which is 512MiB by default.
resources:
  requests: { cpu: "1", memory: 1Gi }
  limits: { memory: 5Gi }

# One of several pods that is to end serves on while the cluster's DNS caches an answer, so that callers
# can find the others. Then it waits this long for its calls: keep that above limits.time.
dnsCacheSeconds: 30
drainSeconds: 60

# Each pod's audit record and other state. Kubernetes lets neither key change after the install.
volume:
  size: 5Gi
  storageClass: ""

# The ranges of your pods, Services and nodes, if they are not private ones.
clusterNetworks: []

networkPolicy:
  enabled: true
  # Who may call, as a NetworkPolicy's `from`. By default, the pods of this namespace.
  callers:
    - podSelector: {}
  # Rules for what the daemon may reach besides DNS and public addresses, such as a collector.
  egress: []

# The daemon needs none. No tool can read its token.
serviceAccount:
  name: default
  mountToken: false

podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

# As in a pod's spec.
env: []
podAnnotations: {}
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
affinity: {}
