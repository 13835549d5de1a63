# A pod that uses its node's cache, which the chart's DaemonSet serves.
apiVersion: v1
kind: Pod
metadata:
  name: terraform
spec:
  initContainers:
    # Fails, and is tried again, until the node's cache serves.
    - name: providerfs-wait
      image: providerfs:0.1.0
      args: [status, --check, /providerfs/cache]
      securityContext: &confined {runAsUser: 1000, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts: &cache
        - {name: providerfs, mountPath: /providerfs, mountPropagation: HostToContainer}
  containers:
    - name: app
      image: hashicorp/terraform:1.15.5
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      securityContext: *confined
      env:
        - {name: TF_PLUGIN_CACHE_DIR, value: /providerfs/cache}
      volumeMounts: *cache
  volumes:
    - {name: providerfs, hostPath: {path: /var/lib/providerfs/shared, type: DirectoryOrCreate}}
