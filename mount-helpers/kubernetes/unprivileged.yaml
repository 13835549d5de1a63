# For the `restricted` Pod Security level, and for clusters that allow no mounts. The wrapper works alone.
apiVersion: v1
kind: Pod
metadata:
  name: terraform
spec:
  # The store is private to one uid, so every container has the app's.
  securityContext: {runAsNonRoot: true, runAsUser: 100, seccompProfile: {type: RuntimeDefault}}
  initContainers:
    - name: providerfs-wrapper
      image: providerfs:0.2.0
      # Name only clients that the app's image has.
      args: [wrap, /providerfs/bin, --copy, --name=terraform]
      securityContext: &confined {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts:
        - {name: providerfs, mountPath: /providerfs}
    # Optional: the wrapper downloads whatever is missing. For lock files, add: --lock, /etc/providerfs/NAME.lock.hcl
    - name: providerfs-fetch
      image: providerfs:0.2.0
      args: [fetch, --store=/providerfs/store, --optional, "hashicorp/null@~> 3.0"]
      securityContext: *confined
      # Both optional: variables such as TF_TOKEN_*, HTTPS_PROXY and TF_CLI_CONFIG_FILE, and files.
      envFrom:
        - secretRef: {name: providerfs, optional: true}
      volumeMounts:
        - {name: providerfs, mountPath: /providerfs}
        - {name: providerfs-config, mountPath: /etc/providerfs, readOnly: true}
  containers:
    - name: app
      image: hashicorp/terraform:1.15.5
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      securityContext: *confined
      env:
        - {name: PROVIDERFS_NO_MOUNT, value: "1"}
        - {name: PROVIDERFS_STORE, value: /providerfs/store}
        - {name: PROVIDERFS_MAX_SIZE, value: 8Gi}
        # The wrapper's directory, and then the image's own PATH.
        - {name: PATH, value: "/providerfs/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
      volumeMounts:
        - {name: providerfs, mountPath: /providerfs}
  volumes:
    # To outlive the pod, with store-claim.yaml and an fsGroup: persistentVolumeClaim: {claimName: providerfs}
    - {name: providerfs, emptyDir: {}}
    - {name: providerfs-config, configMap: {name: providerfs, optional: true}}
