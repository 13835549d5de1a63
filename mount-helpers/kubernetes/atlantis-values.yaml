# Values for the Atlantis chart: providerfs as a sidecar. Apply store-claim.yaml first.
statefulSet:
  shareProcessNamespace: true

# The wrapper, and wrappers for the image's other versions, such as terraform1.9.8. Add any extraPath of your own after them.
extraPath: /providerfs/bin:/atlantis-data/bin/.providerfs

# /atlantis-data, here and above, is the chart's atlantisDataDirectory.
environment:
  TF_PLUGIN_CACHE_DIR: /providerfs/cache
  # Each version that Atlantis downloads to this directory is wrapped.
  PROVIDERFS_WATCH: /atlantis-data/bin
  # The mirrors of git modules and the record of inits then outlive the pod.
  PROVIDERFS_STORE: /atlantis-data/providerfs

initContainers:
  - name: providerfs-wrapper
    image: providerfs:0.2.0
    # Name only clients that the app's image has.
    args: [wrap, /providerfs/bin, --copy, "--name=terraform,tofu"]
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
    volumeMounts:
      - {name: providerfs, mountPath: /providerfs}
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

extraVolumeMounts:
  - {name: providerfs, mountPath: /providerfs, mountPropagation: HostToContainer}

extraVolumes:
  - {name: providerfs, emptyDir: {}}
  - {name: providerfs-store, persistentVolumeClaim: {claimName: providerfs}}
