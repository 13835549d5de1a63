# A pod that uses its node's cache, which the chart's DaemonSet serves.
apiVersion: v1
kind: Pod
metadata:
  name: terraform
spec:
  initContainers:
    # Fails, and is tried again, until the node's cache serves.
    - name: providerfs-wait
      image: providerfs:0.2.0
      args: [status, --check, /providerfs/cache]
      securityContext: &confined {runAsUser: 1000, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts: &mounts
        - {name: providerfs, mountPath: /providerfs, mountPropagation: HostToContainer}
        - {name: providerfs-wrapper, mountPath: /providerfs-wrapper}
    - name: providerfs-wrapper
      image: providerfs:0.2.0
      args: [wrap, /providerfs-wrapper, --copy, --name=terraform]
      securityContext: *confined
      volumeMounts: *mounts
  containers:
    - name: app
      image: hashicorp/terraform:1.15.5
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      securityContext: *confined
      env:
        - {name: TF_PLUGIN_CACHE_DIR, value: /providerfs/cache}
        # The wrapper's directory, and then the image's own PATH.
        - {name: PATH, value: "/providerfs-wrapper:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
      volumeMounts: *mounts
  volumes:
    - {name: providerfs-wrapper, emptyDir: {}}
    - {name: providerfs, hostPath: {path: /var/lib/providerfs/shared, type: DirectoryOrCreate}}
