image:
  repository: providerfs
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# On each node. The store is in `store`. Pods without the CSI driver mount `shared`, and use `shared/cache`.
hostPath: /var/lib/providerfs

maxSize: 20Gi
minIdle: 24h
# The uids that may install, joined by commas; `any`; or "" for a cache that only `fetch` fills.
allowInstall: any
# Whether every pod on a node may read the providers that were downloaded with credentials, by a pod or by `fetch` below.
# Set it if the nodes have one tenant. Otherwise each pod downloads those for itself.
shareAuthenticated: false
extraArgs: []

# The CSI driver gives the cache and the wrapper to pods with no privileges. It needs Linux 5.12.
# A pod with its volume cannot end without it, so delete those pods before you disable or rename it.
csi:
  enabled: false
  # The namespaces whose pods may install, as far as allowInstall lets their uids, which here holds for root too.
  # `*` stands for any run of characters. All other pods get a read-only cache.
  installNamespaces: []
  # What pods put in `csi.driver`. Each release of this chart needs its own, and its own hostPath.
  driverName: providerfs
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # How many nodes an upgrade rolls at one time, such as 5 or "10%".
  nodesAtOnce: 1
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}

# Releases to withdraw and refuse, such as {package: "hashicorp/aws@6.1.0", reason: "deletes buckets"}.
# A package is [HOST/]NAMESPACE/TYPE[@CONSTRAINT]; anything else fails the rendering.
# A change reaches the running pods within about a minute, and restarts nothing.
block: []

# Fetched each time the pod starts. A failure only warns.
fetch:
  # Such as "hashicorp/aws@~> 6.0"
  providers: []
  # Lock files, by any name, with their contents.
  lockFiles: {}
  # The network mirror that all nodes share. Without it, each asks the registries.
  mirror: ""
  # PEM, if a private authority signed the mirror's certificate.
  caBundle: ""
  # For HTTPS_PROXY, and for TF_TOKEN_* with shareAuthenticated.
  envFrom: []

metrics:
  enabled: true
  port: 9742
  # Needs the Prometheus Operator. Otherwise the prometheus.io annotations are there.
  podMonitor: false
  # Needs the Prometheus Operator too. The rules are in alerts.yaml.
  alerts: false

# Set no memory limit: the providers' pages can be charged to this container.
resources:
  requests: {cpu: 100m, memory: 128Mi}

# OnDelete leaves the moment to you. Without the CSI driver, a restart fails the runs of that moment.
updateStrategy: RollingUpdate
# With the CSI driver, this is system-node-critical if empty.
priorityClassName: ""
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
affinity: {}
