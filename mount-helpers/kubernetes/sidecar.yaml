# A pod with a cache of its own. It needs Kubernetes 1.29, and a namespace that allows privileged pods.
apiVersion: v1
kind: Pod
metadata:
  name: terraform
spec:
  # providerfs must see the clients' processes, to keep their installs apart.
  shareProcessNamespace: true
  initContainers:
    # Optional. For lock files, add: --lock, /etc/providerfs/NAME.lock.hcl
    - name: providerfs-fetch
      image: providerfs:0.2.0
      args: [fetch, --optional, "hashicorp/null@~> 3.0"]
      # The store belongs to the user of the sidecar.
      securityContext: {runAsUser: 0, runAsNonRoot: false, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      # Both optional: variables such as TF_TOKEN_*, HTTPS_PROXY and TF_CLI_CONFIG_FILE, and files.
      envFrom:
        - secretRef: {name: providerfs, optional: true}
      volumeMounts:
        - {name: providerfs-store, mountPath: /store}
        - {name: providerfs-config, mountPath: /etc/providerfs, readOnly: true}
    - name: providerfs-holder
      image: providerfs:0.2.0
      # It keeps the mount's connection while the next container restarts. Being first, it ends last.
      restartPolicy: Always
      args: [hold, /providerfs/cache]
      # It unmounts if the other one is killed while the pod is being deleted.
      securityContext: {privileged: true, runAsUser: 0, runAsNonRoot: false}
      resources:
        requests: {cpu: 1m, memory: 8Mi}
      volumeMounts:
        - {name: providerfs-store, mountPath: /store}
        - {name: providerfs, mountPath: /providerfs, mountPropagation: Bidirectional}
    - name: providerfs
      image: providerfs:0.2.0
      # This makes it a sidecar: it starts before the app and ends after it.
      restartPolicy: Always
      # A subdirectory of the volume. After a crash, a mount on its root would keep this container from starting.
      # The pod is one tenant, so its containers may share the providers that need credentials.
      args: [mount, /providerfs/cache, --foreground, --allow-install=any, --share-authenticated, --max-size=4Gi]
      securityContext: {privileged: true, runAsUser: 0, runAsNonRoot: false}
      startupProbe:
        exec: {command: [providerfs, status, --check, /providerfs/cache]}
        periodSeconds: 1
        timeoutSeconds: 6
        failureThreshold: 120
      livenessProbe:
        exec: {command: [providerfs, status, --check, --timeout=20s, /providerfs/cache]}
        periodSeconds: 30
        timeoutSeconds: 25
      resources:
        requests: {cpu: 50m, memory: 64Mi}
      volumeMounts:
        - {name: providerfs-store, mountPath: /store}
        - {name: providerfs, mountPath: /providerfs, mountPropagation: Bidirectional}
    - name: providerfs-wrapper
      image: providerfs:0.2.0
      args: [wrap, /providerfs/bin, --copy, --name=terraform]
      securityContext: {runAsUser: 100, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts:
        - {name: providerfs, mountPath: /providerfs}
  containers:
    - name: app
      image: hashicorp/terraform:1.15.5
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      securityContext: {runAsUser: 100, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      env:
        - {name: TF_PLUGIN_CACHE_DIR, value: /providerfs/cache}
        # The wrapper's directory, and then the image's own PATH.
        - {name: PATH, value: "/providerfs/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
      volumeMounts:
        # Without the propagation, or with a subPath, the app would not see a new mount.
        - {name: providerfs, mountPath: /providerfs, mountPropagation: HostToContainer}
  volumes:
    - {name: providerfs, emptyDir: {}}
    # To outlive the pod, with store-claim.yaml: persistentVolumeClaim: {claimName: providerfs}
    - {name: providerfs-store, emptyDir: {}}
    - {name: providerfs-config, configMap: {name: providerfs, optional: true}}
